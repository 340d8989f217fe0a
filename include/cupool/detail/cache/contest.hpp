// Noticing that another thread begins and ends captures on a recorded stream.
//
// The driver does not guard a stream against that. cuEventRecord, cuStreamWriteValue32, cuStreamGetId and
// cuStreamGetCaptureInfo all crash in it then, even straight after cuStreamIsCapturing has said no, and the
// calls that cover a whole context invalidate the capture. So the contract forbids such a free. Only
// cuStreamIsCapturing survives, and this uses it to spare a program that breaks the rule often. It cannot
// foresee a first capture.
#pragma once

#include <cupool/detail/cache/pool_lock.hpp>
#include <optional>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Whether a capture begins or ends during the call, which only another thread can have done.
inline bool changes_while_watched(CUstream stream) noexcept {
  constexpr int looks = 4096;  // About 100 microseconds, or ten of the shortest captures.
  bool seen_capturing = false, seen_idle = false;
  for (int look = 0; look < looks && !(seen_capturing && seen_idle); ++look) {
    if (const std::optional<bool> capturing = is_capturing(stream))
      (*capturing ? seen_capturing : seen_idle) = true;
  }
  return seen_capturing && seen_idle;
}

/// Watches a stream that is new to the pool, or that captures while the freeing stream does not. One that has
/// changed under watch stays contested. May release the mutex.
inline bool is_contested(pool_lock& lock, CUstream recorded, bool freed_in_capture) {
  constexpr std::size_t most_remembered = 4096;
  std::unordered_map<CUstream, bool>& contested = lock.cache.contested;
  if (const auto known = contested.find(recorded); known != contested.end()) {
    if (known->second || freed_in_capture || is_capturing(recorded) != true) return known->second;
  }
  const bool changed = lock.unlocked([&] { return changes_while_watched(recorded); });
  if (contested.size() >= most_remembered) contested.clear();
  return contested[recorded] |= changed;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
