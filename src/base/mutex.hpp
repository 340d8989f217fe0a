// Mutexes that the compiler's lock analysis can see.
#pragma once

#include <atomic>
#include <chrono>
#include <cupool/detail/base/abi.hpp>
#include <cupool/detail/base/annotations.hpp>
#include <cupool/detail/base/assert.hpp>
#include <cupool/detail/base/compiler.hpp>
#include <mutex>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// It spins for a while before it sleeps.
class CUPOOL_LOCKABLE mutex {
 public:
  void lock() CUPOOL_ACQUIRES() CUPOOL_UNANALYSED {
    if (!mutex_.try_lock()) lock_contended();
    looks_taken_.store(true, std::memory_order_relaxed);
  }

  void unlock() noexcept CUPOOL_RELEASES() CUPOOL_UNANALYSED {
    looks_taken_.store(false, std::memory_order_relaxed);
    mutex_.unlock();
  }

 private:
  CUPOOL_NOINLINE void lock_contended() CUPOOL_UNANALYSED {
    using clock = std::chrono::steady_clock;
    for (const clock::time_point until = clock::now() + longest_spin; clock::now() < until;) {
      if (!looks_taken_.load(std::memory_order_relaxed) && mutex_.try_lock()) return;
    }
    mutex_.lock();
  }

  /// Most are held for a few microseconds at most. Once one thread sleeps, each unlock pays tens to wake it.
  static constexpr std::chrono::microseconds longest_spin{30};

  std::mutex mutex_;
  std::atomic<bool> looks_taken_{false};  ///< Spinning on this leaves the holder its cache line.
};

class CUPOOL_SCOPED_LOCK mutex_lock {
 public:
  explicit mutex_lock(mutex& target) CUPOOL_ACQUIRES(target) : lock_{target} {}
  ~mutex_lock() CUPOOL_RELEASES() {}

  void unlock() CUPOOL_RELEASES() { lock_.unlock(); }
  void lock() CUPOOL_ACQUIRES() { lock_.lock(); }

 private:
  std::unique_lock<mutex> lock_;
};

/// A pool's mutex. It counts its holders, so that the simulated driver can refuse a blocking call from one.
class pool_mutex {
 public:
  void lock() CUPOOL_UNANALYSED {
    CUPOOL_ASSERT(!any_held());
    mutex_.lock();
    ++*(counted_in_ = &held_);
  }

  void unlock() noexcept CUPOOL_UNANALYSED {
    --*counted_in_;
    mutex_.unlock();
  }

  /// Whether the calling thread holds that of any pool.
  [[nodiscard]] static bool any_held() noexcept { return held_ != 0; }

 private:
  static inline thread_local int held_ = 0;

  int* counted_in_ = nullptr;  ///< Each library has a count, and one can unlock what another has locked.
  mutex mutex_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
