// Small numbers for threads, by which each gets its own part of what all would otherwise write to.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <cupool/detail/base/abi.hpp>
#include <cupool/detail/base/compiler.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// A seat below this has one thread at a time, which gives it up at its end.
inline constexpr unsigned single_seats = 64;
/// The threads beyond those share the other seats.
inline constexpr unsigned all_seats = 2 * single_seats;

/// A process has one. A new thread gets the lowest free seat, and so inherits what an ended one has cached.
class seating {
 public:
  /// `leave` must pass its argument to `release`.
  CUPOOL_API explicit seating(void (*leave)(void*)) noexcept;

  /// The same for a thread, whichever library asks.
  CUPOOL_SLOW_PATH unsigned claim() noexcept;
  CUPOOL_API void release(void* ticket) noexcept;

  /// No thread has had a seat from this one on.
  [[nodiscard]] unsigned ever_used() const noexcept { return ever_used_; }

 private:
  pthread_key_t key_{};
  const bool has_key_;
  std::atomic<std::uint64_t> taken_{0};
  std::atomic<unsigned> sharers_{0};
  std::atomic<unsigned> ever_used_{0};
};

}  // namespace detail
CUPOOL_END_NAMESPACE
