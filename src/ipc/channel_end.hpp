// What a channel consists of: a socket, and a link for each direction that has been used.
#pragma once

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

  /// Needs the context of `stream` current.
  export_link& ensure_outgoing(CUstream stream) {
    const std::lock_guard lock{sending};
    if (!outgoing) {
      if (!kept) kept.emplace(socket.get());
      auto link = std::make_shared<export_link>(stream);
      background::start(link);
      outgoing = std::move(link);
    }
    return *outgoing;
  }

  /// Empty if no message is there. After a message that cannot be admitted, nothing later can be trusted,
  /// so the rest goes back to the sender and every call gives the same error.
  std::optional<claim> try_admit(packet& arrived, decoded_buffer& received, CUstream stream) {
    const std::lock_guard lock{receiving};
    if (failure) std::rethrow_exception(failure);
    const transfer result = try_receive(socket.get(), arrived);
    if (result == transfer::would_block) return std::nullopt;
    if (result == transfer::closed) {
      if (incoming) incoming->close();
      throw_peer_closed();
    }
    try {
      received = decode_buffer(arrived.bytes(), arrived.fd_count);
      const bool first = (received.message.header.flags & opens_link) != 0;
      expect(first == !incoming, "it is out of sequence");
      if (first) open_incoming(arrived, stream);
      return incoming->admit(received.message, std::move(arrived.fds[first ? 2 : 0]));
    } catch (...) {
      failure = std::current_exception();
      ::shutdown(socket.get(), SHUT_RD);
      if (incoming) incoming->close();
      while (try_receive(socket.get(), arrived) == transfer::done) continue;
      throw;
    }
  }

  void open_incoming(packet& arrived, CUstream stream) {
    {
      const std::lock_guard lock{sending};
      if (!kept) kept.emplace(socket.get());
    }
    auto link = std::make_shared<import_link>(std::move(arrived.fds[0]), arrived.fds[1], stream);
    import_link::start(link);
    incoming = std::move(link);
  }

  unique_fd socket;

  std::mutex sending;
  std::optional<background::kept_from_children> kept;  ///< An unused channel may be inherited.
  std::shared_ptr<export_link> outgoing;

  std::mutex receiving;
  std::shared_ptr<import_link> incoming;
  std::exception_ptr failure;
};

}  // namespace ipc::detail
CUPOOL_END_NAMESPACE
