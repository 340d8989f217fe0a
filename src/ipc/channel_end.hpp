// What a channel consists of: a socket, and a link for each direction that has been used.
#pragma once

#include <cupool/ipc/channel.hpp>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>

#include "export_link.hpp"
#include "import_link.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace ipc::detail {

struct channel_end {
  explicit channel_end(unique_fd connected) : socket{std::move(connected)} {}

  static channel_end& of(const channel& open) { return open.opened(); }

  ~channel_end() {
    if (!driver_usable()) return;
    if (outgoing) outgoing->close();
    if (incoming) incoming->close();
  }

  export_link* existing_outgoing() {
    require_driver_usable();
    const std::lock_guard lock{sending};
    return outgoing.get();
  }

  // These need the context of `stream` current. A direction that starts without a stream never takes one.

  export_link& ensure_outgoing(std::optional<CUstream> stream) {
    const std::lock_guard lock{sending};
    if (!outgoing) {
      if (!kept) kept.emplace(socket.get());
      auto link = std::make_shared<export_link>(stream);
      background::start(link);
      outgoing = std::move(link);
    }
    return *outgoing;
  }

  /// Empty if no buffer is there. After a message that cannot be admitted, nothing later can be trusted,
  /// so the rest goes back to the sender and every call gives the same error.
  std::optional<claim> try_admit(packet& arrived, decoded_buffer& received, std::optional<CUstream> stream) {
    const std::lock_guard lock{receiving};
    if (failure) std::rethrow_exception(failure);
    for (transfer result; (result = try_receive(socket.get(), arrived)) != transfer::would_block;) {
      if (result == transfer::closed) {
        if (incoming) incoming->close();
        throw_peer_closed();
      }
      try {
        if (decode_header(arrived.bytes()).type == message_type::pages) {
          const decoded_pages pages = decode_pages(arrived.bytes(), arrived.fd_count);
          unique_fd* const descriptors = open_incoming(pages.message.header, arrived, stream);
          incoming->admit(pages, descriptors);
          arrived.fds = {};
          continue;
        }
        received = decode_buffer(arrived.bytes(), arrived.fd_count);
        unique_fd* const descriptor = open_incoming(received.message.header, arrived, stream);
        return incoming->admit(received.message, std::move(*descriptor));
      } catch (...) {
        failure = std::current_exception();
        ::shutdown(socket.get(), SHUT_RD);
        if (incoming) incoming->close();
        while (try_receive(socket.get(), arrived) == transfer::done) continue;
        throw;
      }
    }
    return std::nullopt;
  }

  /// If the message is the first. Gives its descriptors after those of the link.
  unique_fd* open_incoming(const message_header& header, packet& arrived, std::optional<CUstream> stream) {
    expect((link_descriptors(header) != 0) == !incoming, "it is out of sequence");
    if (incoming) return arrived.fds.data();
    {
      const std::lock_guard lock{sending};
      if (!kept) kept.emplace(socket.get());
    }
    auto link = std::make_shared<import_link>(std::move(arrived.fds[0]), arrived.fds[1], stream);
    import_link::start(link);
    incoming = std::move(link);
    return &arrived.fds[link_descriptors(header)];
  }

  unique_fd socket;

  /// Guards the start of the links.
  std::mutex sending;
  std::optional<background::kept_from_children> kept;  ///< An unused channel may be inherited.
  std::shared_ptr<export_link> outgoing;

  /// Keeps the incoming messages in their order. It comes before `sending`.
  std::mutex receiving;
  std::shared_ptr<import_link> incoming;
  std::exception_ptr failure;
};

}  // namespace ipc::detail
CUPOOL_END_NAMESPACE
