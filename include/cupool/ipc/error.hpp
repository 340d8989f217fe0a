#pragma once

#include <chrono>
#include <cupool/detail/base/abi.hpp>
#include <cupool/detail/base/compiler.hpp>
#include <stdexcept>
#include <string>

CUPOOL_BEGIN_NAMESPACE
namespace ipc {

/// The time-out that never expires.
inline constexpr std::chrono::milliseconds forever = std::chrono::milliseconds::max();

enum class errc {
  timed_out = 1,       ///< The call can be repeated.
  peer_closed,         ///< The other end of the channel is closed, or its process is gone.
  peer_lost,           ///< The peer died or failed with a buffer under way.
  untrusted_peer,      ///< The peer runs as a user who is not trusted.
  path_in_use,         ///< The path holds a live socket, or a file that is no socket.
  short_message,       ///< A message ends early.
  long_message,        ///< A message passes the size limit.
  unknown_version,     ///< A message or a handle comes from an incompatible cupool.
  malformed_message,   ///< A field of a message or a handle has an impossible value.
  missing_descriptor,  ///< A descriptor did not arrive, or is of the wrong kind.
  out_of_bounds,       ///< A size or an offset reaches past the memory that was mapped.
  device_not_visible,  ///< The memory is on a GPU that this process cannot see.
  unsupported,         ///< The driver or the machine lacks the feature.
  system,              ///< A system call failed.
};

/// A failure of the peer, the transport or the machine. The caller's own mistakes throw
/// std::invalid_argument, and driver failures cupool::cuda_error.
class CUPOOL_VISIBLE error : public std::runtime_error {
 public:
  error(errc code, const std::string& what) : std::runtime_error{"cupool: " + what}, code_{code} {}

  errc code() const noexcept { return code_; }

 private:
  errc code_;
};

}  // namespace ipc
CUPOOL_END_NAMESPACE
