#pragma once

#include <unistd.h>

#include <chrono>
#include <cupool/detail/base/descriptor.hpp>
#include <cupool/ipc/buffer.hpp>
#include <cupool/ipc/limits.hpp>
#include <memory>
#include <string>
#include <utility>
#include <vector>

CUPOOL_BEGIN_NAMESPACE
namespace ipc {

namespace detail {
class bound_socket;
struct channel_end;
}  // namespace detail

/// Whom a channel may be with. A peer can reach the whole of every pool that it gets a block from.
struct trust {
  std::vector<uid_t> users{::geteuid()};
};

class channel;

/// Waits for a listener to appear at `path`. It needs no CUDA.
CUPOOL_API channel connect(const std::string& path,
                           std::chrono::milliseconds timeout = std::chrono::seconds{10},
                           const trust& trusted = {});

/// Two connected ends for a parent and its child, each of which closes the other's. It needs no CUDA.
CUPOOL_API std::pair<channel, channel> channel_pair();

/// One end of a connection that carries buffers in both directions. Any number of threads may send and
/// receive at once, but none while the channel is closed or moved.
class channel {
 public:
  channel() = default;

  /// Takes over the `fd()` of an unused channel, which reached this process through exec or another socket.
  [[nodiscard]] CUPOOL_API static channel adopt(int fd, const trust& trusted = {});

  /// Lends `bytes` at `pointer`, which lie in a live block of `resource`, as the work queued on `stream`
  /// leaves them. The block may be freed at once. Waits only if the peer is far behind. With zero bytes,
  /// the receiving stream still waits for `stream`.
  ///
  /// Each new page travels as a descriptor, and it also waits while half as many are unreceived as the
  /// process may open. If it then fails, the peer's `fd()` can be readable with no buffer to receive.
  template <class Resource>
  void send(const Resource& resource, const void* pointer, std::size_t bytes, cuda::stream_ref stream,
            std::string_view metadata = {}, std::chrono::milliseconds timeout = forever) {
    send_block(resource.pool(), pointer, bytes, stream_of(resource, stream), metadata, timeout);
  }

  /// Waits for the next message, but not for the GPU: it is `stream` that waits for the sender's work. Throws
  /// `errc::peer_closed` after the last buffer.
  buffer receive(cuda::stream_ref stream, std::chrono::milliseconds timeout = forever,
                 cupool::detail::null_stream meaning = cupool::detail::null_stream_here) {
    return receive_on(meaning.resolve(stream.get()), timeout);
  }

  /// How many sent buffers have not come back yet.
  [[nodiscard]] CUPOOL_API std::size_t outstanding() const;

  /// Waits until `outstanding()` is `at_most` or less: before exit, or to limit how far a producer runs
  /// ahead. Throws if a buffer came back only because the peer went away.
  CUPOOL_API void wait_released(std::chrono::milliseconds timeout = forever, std::size_t at_most = 0) const;

  /// For poll or epoll: readable when `receive` would not wait. -1 once closed.
  [[nodiscard]] CUPOOL_API int fd() const noexcept;

  /// What the destructor does. Buffers that either side still holds stay valid.
  void close() noexcept { state_.reset(); }

 private:
  friend class listener;
  friend struct detail::channel_end;
  friend channel connect(const std::string&, std::chrono::milliseconds, const trust&);
  friend std::pair<channel, channel> channel_pair();

  struct closer {
    CUPOOL_API void operator()(detail::channel_end* end) const noexcept;
  };

  CUPOOL_API explicit channel(cupool::detail::unique_fd socket);

  [[nodiscard]] CUPOOL_API detail::channel_end& opened() const;
  CUPOOL_API void send_block(const memory_pool_base& from, const void* pointer, std::size_t bytes,
                             CUstream stream, std::string_view metadata, std::chrono::milliseconds timeout);
  CUPOOL_API buffer receive_on(CUstream stream, std::chrono::milliseconds timeout);

  std::unique_ptr<detail::channel_end, closer> state_;
};

/// Accepts channels at a path, and removes the socket file at its end. It needs no CUDA.
class listener {
 public:
  /// Replaces a socket file that nothing is bound to any more, but never a live one or another kind of file.
  CUPOOL_API explicit listener(const std::string& path, trust trusted = {});

  /// An untrusted peer is turned away with `errc::untrusted_peer`; the listener goes on working.
  [[nodiscard]] CUPOOL_API channel accept(std::chrono::milliseconds timeout = forever) const;

  /// For poll or epoll: readable when `accept` would not wait.
  [[nodiscard]] CUPOOL_API int fd() const noexcept;

 private:
  struct closer {
    CUPOOL_API void operator()(detail::bound_socket* socket) const noexcept;
  };

  std::unique_ptr<detail::bound_socket, closer> socket_;
};

}  // namespace ipc
CUPOOL_END_NAMESPACE
