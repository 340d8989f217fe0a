// Faults of driver 580, and what keeps cupool clear of them.
//
// Two more are kept beside the calls that they concern: see `destroy_pool` and `revoke_peers`.
#pragma once

#include "stream.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

struct pool_lifecycle {
  static constexpr const char* process_wide_name = "pool lifecycle";

  mutex lock;
};

/// Held while a pool is created, destroyed, exported or imported: doing these at once has crashed the driver.
inline mutex& pool_lifecycle_mutex() noexcept { return process_wide<pool_lifecycle>().lock; }

/// A free that is pending on a green context's default stream is lost for good when that context is
/// destroyed. `context` is the one in which the handle was given, and `regular` that of `regular_context_of`.
inline bool may_lose_frees(CUstream stream, unsigned long long context, unsigned long long regular) noexcept {
  return is_default_stream(stream) && context != regular;
}

/// The driver deadlocks if it first needs its callback thread while a thread exits, as it does when that
/// thread's default stream still has work that follows a pool allocation on any stream. An empty callback in
/// the current context starts it in good time. It gets a stream of its own, since it may queue behind the
/// program's callbacks. Keep that stream: under compute-sanitizer, destroying one waits for it.
inline unique_stream start_callback_thread() CUPOOL_UNLOCKED {
  unique_stream stream = make_stream();
  driver().launch_host_function.or_throw(stream.get(), [](void*) {}, nullptr);
  return stream;
}

/// Whether another thread begins or ends a capture on the stream during this call.
///
/// The driver does not guard a stream against that. cuEventRecord, cuStreamWriteValue32, cuStreamGetId and
/// cuStreamGetCaptureInfo all crash in it then, even straight after cuStreamIsCapturing has said no, and the
/// calls that cover a whole context invalidate the capture. Only cuStreamIsCapturing survives.
inline bool captures_change_on(CUstream stream) noexcept CUPOOL_UNLOCKED {
  constexpr int looks = 4096;  // About 100 microseconds, or ten of the shortest captures.
  bool seen_capturing = false, seen_eager = false;
  for (int look = 0; look < looks && !(seen_capturing && seen_eager); ++look) {
    if (const std::optional<bool> capturing = is_capturing(stream))
      (*capturing ? seen_capturing : seen_eager) = true;
  }
  return seen_capturing && seen_eager;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
