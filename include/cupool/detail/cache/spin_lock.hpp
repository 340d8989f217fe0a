// A lock for sections of a few dozen instructions: one atomic exchange, where a mutex costs two.
#pragma once

#include <atomic>
#include <chrono>
#include <cupool/detail/abi.hpp>
#include <cupool/detail/compiler.hpp>
#include <thread>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class spin_lock {
 public:
  CUPOOL_INLINE void lock() noexcept {
    if (CUPOOL_UNLIKELY(taken_.exchange(true, std::memory_order_acquire))) contend();
  }

  CUPOOL_INLINE void unlock() noexcept { taken_.store(false, std::memory_order_release); }

 private:
  /// Ends up sleeping, so that a holder of lower priority gets to run.
  CUPOOL_NOINLINE void contend() noexcept {
    for (unsigned tries = 0;
         taken_.load(std::memory_order_relaxed) || taken_.exchange(true, std::memory_order_acquire);
         ++tries) {
      if (tries > 2000) {
        std::this_thread::sleep_for(std::chrono::microseconds{20});
      } else if (tries > 1000) {
        std::this_thread::yield();
      }
    }
  }

  std::atomic<bool> taken_{false};
};

}  // namespace detail
CUPOOL_END_NAMESPACE
