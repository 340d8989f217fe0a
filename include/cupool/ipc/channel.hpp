#pragma once

#include <cupool/detail/ipc/export_link.hpp>
#include <cupool/detail/ipc/rendezvous.hpp>
#include <cupool/ipc/buffer.hpp>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

CUPOOL_BEGIN_NAMESPACE
namespace ipc {

inline constexpr std::size_t max_metadata_size = detail::metadata_limit;

/// The most buffers that one direction of a channel can have out at once.
inline constexpr std::size_t max_outstanding = detail::slot_count;

/// Whom a channel may be with. A peer can reach the whole of every pool that it gets a block from.
struct trust {
  std::vector<uid_t> users{::geteuid()};
};

class channel;
inline channel connect(const std::string& path, std::chrono::milliseconds timeout = std::chrono::seconds{10},
                       const trust& trusted = {});
inline std::pair<channel, channel> channel_pair();

/// One end of a connection that carries buffers in both directions. Any number of threads may send and
/// receive at once, but none while the channel is closed or moved.
class channel {
 public:
  channel() = default;

  /// Takes over the `fd()` of an unused channel, which reached this process through exec or another socket.
  [[nodiscard]] static channel adopt(int fd, const trust& trusted = {}) {
    if (!detail::is_packet_socket(fd)) {
      detail::refuse("adopt descriptor " + std::to_string(fd), "it is not a Unix SOCK_SEQPACKET socket");
    }
    detail::unique_fd socket{fd};
    detail::check_peer(fd, trusted.users);
    ::fcntl(fd, F_SETFD, FD_CLOEXEC);
    return channel{std::move(socket)};
  }

  /// Lends `bytes` at `pointer`, which lie in a live block of `resource`, as the work queued on `stream`
  /// leaves them. The block may be freed at once. Waits only if the peer is far behind.
  template <class Resource>
  void send(const Resource& resource, const void* pointer, std::size_t bytes, cuda::stream_ref stream,
            std::string_view metadata = {}, std::chrono::milliseconds timeout = forever) {
    send_block(detail::state_of(resource.pool()), pointer, bytes, stream_of(resource, stream), metadata,
               detail::deadline{timeout});
  }

  /// Waits for the next message, but not for the GPU: it is `stream` that waits for the sender's work. Throws
  /// `errc::peer_closed` after the last buffer.
  buffer receive(cuda::stream_ref stream, std::chrono::milliseconds timeout = forever,
                 detail::null_stream meaning = detail::null_stream_here) {
    state& self = opened();
    const detail::deadline until{timeout};
    detail::load_sharing();
    CUstream handle = detail::spell_out(stream, meaning);
    const detail::stream_scope scope{handle, 0, "receive a buffer"};

    detail::packet packet;
    detail::decoded_buffer received{};
    std::optional<detail::claim> held;
    while (!(held = self.try_admit(packet, received, handle))) {
      if (!detail::wait_for(fd(), POLLIN, until)) throw error{errc::timed_out, "no buffer arrived in time"};
    }
    return buffer{self.incoming, *held, received, handle};
  }

  /// How many sent buffers have not come back yet.
  [[nodiscard]] std::size_t outstanding() const {
    detail::export_link* const link = opened().existing_outgoing();
    return link != nullptr ? link->outstanding() : 0;
  }

  /// Waits until `outstanding()` is `at_most` or less: before exit, or to limit how far a producer runs
  /// ahead. Throws if a buffer came back only because the peer went away.
  void wait_released(std::chrono::milliseconds timeout = forever, std::size_t at_most = 0) const {
    if (auto* const link = opened().existing_outgoing())
      link->wait_released(at_most, detail::deadline{timeout});
  }

  /// For poll or epoll: readable when `receive` would not wait. -1 once closed.
  [[nodiscard]] int fd() const noexcept { return state_ ? state_->socket.get() : -1; }

  /// What the destructor does. Buffers that either side still holds stay valid.
  void close() noexcept { state_.reset(); }

 private:
  friend class listener;
  friend channel connect(const std::string&, std::chrono::milliseconds, const trust&);
  friend std::pair<channel, channel> channel_pair();

  struct state {
    explicit state(detail::unique_fd connected) : socket{std::move(connected)} {}

    ~state() {
      if (!detail::driver_usable()) return;
      if (outgoing) outgoing->close();
      if (incoming) incoming->close();
    }

    detail::export_link* existing_outgoing() {
      detail::require_driver_usable();
      const std::lock_guard lock{mutex};
      return outgoing.get();
    }

    /// Needs the context of `stream` current.
    detail::export_link& ensure_outgoing(CUstream stream) {
      const std::lock_guard lock{mutex};
      if (!outgoing) {
        if (!kept) kept.emplace(socket.get());
        auto link = std::make_shared<detail::export_link>(stream);
        detail::service::start(link);
        outgoing = std::move(link);
      }
      return *outgoing;
    }

    /// Empty if no message is there. After a message that cannot be admitted, nothing later can be trusted,
    /// so the rest goes back to the sender and every call gives the same error.
    std::optional<detail::claim> try_admit(detail::packet& packet, detail::decoded_buffer& received,
                                           CUstream stream) {
      const std::lock_guard lock{receiving};
      if (failure) std::rethrow_exception(failure);
      const detail::transfer result = detail::try_receive(socket.get(), packet);
      if (result == detail::transfer::would_block) return std::nullopt;
      if (result == detail::transfer::closed) {
        if (incoming) incoming->close();
        detail::throw_peer_closed();
      }
      try {
        received = detail::decode_buffer(packet.bytes(), packet.fd_count);
        const bool first = (received.message.header.flags & detail::opens_link) != 0;
        detail::expect(first == !incoming, "it is out of sequence");
        if (first) open_incoming(packet, stream);
        return incoming->admit(received.message, std::move(packet.fds[first ? 2 : 0]));
      } catch (...) {
        failure = std::current_exception();
        ::shutdown(socket.get(), SHUT_RD);
        if (incoming) incoming->close();
        while (detail::try_receive(socket.get(), packet) == detail::transfer::done) continue;
        throw;
      }
    }

    void open_incoming(detail::packet& packet, CUstream stream) {
      {
        const std::lock_guard lock{mutex};
        if (!kept) kept.emplace(socket.get());
      }
      auto link = std::make_shared<detail::import_link>(std::move(packet.fds[0]), packet.fds[1], stream);
      detail::import_link::start(link);
      incoming = std::move(link);
    }

    detail::unique_fd socket;

    std::mutex mutex;
    std::optional<detail::service::kept_from_children> kept;  ///< An unused channel may be inherited.
    std::shared_ptr<detail::export_link> outgoing;

    std::mutex receiving;
    std::shared_ptr<detail::import_link> incoming;
    std::exception_ptr failure;
  };

  explicit channel(detail::unique_fd socket) : state_{std::make_unique<state>(std::move(socket))} {}

  state& opened() const {
    if (!state_) detail::refuse("use this channel", "it is closed, or was never connected");
    return *state_;
  }

  void send_block(const std::shared_ptr<detail::pool_state>& pool, const void* pointer, std::size_t bytes,
                  CUstream stream, std::string_view metadata, const detail::deadline& until) {
    state& self = opened();
    detail::load_sharing();
    detail::require_shareable(*pool);
    if (!detail::offers(*pool, cudaMemHandleTypePosixFileDescriptor)) {
      detail::refuse("send from a pool that has only fabric handles",
                     "use ipc::export_pool and export_block");
    }
    if (metadata.size() > max_metadata_size) {
      detail::refuse("send " + std::to_string(metadata.size()) + " bytes of metadata",
                     "the limit is " + std::to_string(max_metadata_size));
    }
    const detail::stream_scope scope{stream, pool->home.device(), "send a buffer"};
    detail::lent_block block = bytes != 0 ? detail::lent_block{pool, pointer, bytes} : detail::lent_block{};
    self.ensure_outgoing(stream).send(fd(), pool, std::move(block), stream, metadata, until);
  }

  std::unique_ptr<state> state_;
};

/// Accepts channels at a path, and removes the socket file at its end. It needs no CUDA.
class listener {
 public:
  /// Replaces a socket file that nothing is bound to any more, but never a live one or another kind of file.
  explicit listener(const std::string& path, trust trusted = {})
      : socket_{std::make_unique<detail::bound_socket>(path, std::move(trusted.users))} {}

  /// An untrusted peer is turned away with `errc::untrusted_peer`; the listener goes on working.
  [[nodiscard]] channel accept(std::chrono::milliseconds timeout = forever) const {
    if (!socket_) detail::refuse("accept", "the listener was moved from");
    return channel{socket_->accept(detail::deadline{timeout})};
  }

  /// For poll or epoll: readable when `accept` would not wait.
  [[nodiscard]] int fd() const noexcept { return socket_ ? socket_->fd() : -1; }

 private:
  std::unique_ptr<detail::bound_socket> socket_;
};

/// Waits for a listener to appear at `path`. It needs no CUDA.
inline channel connect(const std::string& path, std::chrono::milliseconds timeout, const trust& trusted) {
  return channel{detail::connect_to(path, trusted.users, detail::deadline{timeout})};
}

/// Two connected ends for a parent and its child, each of which closes the other's. It needs no CUDA.
inline std::pair<channel, channel> channel_pair() {
  auto ends = detail::make_socket_pair();
  return {channel{std::move(ends.first)}, channel{std::move(ends.second)}};
}

}  // namespace ipc
CUPOOL_END_NAMESPACE
