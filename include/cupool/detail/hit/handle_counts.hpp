// Counting a pool's handles, without a counter that all threads write to.
//
// A copy counts in the share of the seat that makes it. An empty share is started by the share of the handle
// that is copied, which keeps one count in it until it becomes empty itself. So a thread can make and drop
// copies of a lasting handle all day without its share ever emptying. No share keeps an older one, so all are
// empty exactly when no handle is left.
#pragma once

#include <array>
#include <cupool/detail/base/process.hpp>
#include <cupool/detail/base/spin_lock.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Counts some of a pool's handles.
struct alignas(64) handle_share {
  std::atomic<std::size_t> count{0};
};

/// Thread-safe.
class handle_counts {
 public:
  /// Counts a copy of a handle that counts in `original`.
  CUPOOL_INLINE handle_share& copy(handle_share& original) noexcept {
    share& own = shares_[own_seat()];
    std::size_t count = own.count.load(std::memory_order_relaxed);
    while (CUPOOL_LIKELY(count != 0)) {
      if (own.count.compare_exchange_weak(count, count + 1, std::memory_order_relaxed)) return own;
    }
    return start(own, original);
  }

  struct new_handle {
    handle_share& share;
    bool is_first;
  };

  /// Counts a handle that is no copy.
  new_handle open() noexcept;

  /// The same, but null if there is no other.
  handle_share* open_if_in_use() noexcept;

  /// Says whether that was the last handle.
  bool drop(handle_share& counted) noexcept;

 private:
  struct share : handle_share {
    const handle_share* keeper = nullptr;  ///< Guarded by the lock.
  };

  CUPOOL_SLOW_PATH handle_share& start(share& own, handle_share& original) noexcept;
  void take_one(handle_share& from) noexcept CUPOOL_REQUIRES(lock_);

  std::array<share, all_seats> shares_;
  spin_lock lock_;  ///< For every change of a count from zero or to it.
  unsigned filled_ CUPOOL_GUARDED_BY(lock_) = 0;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
