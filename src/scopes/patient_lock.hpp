// A spin lock for what many threads take all the time.
#pragma once

#include <chrono>
#include <cupool/detail/base/spin_lock.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// A thread that finds it taken stays away for a while. Moving its cache line between cores takes several
/// times as long as the work that it guards, and each look by a waiter would move it.
class patient_lock {
 public:
  CUPOOL_INLINE void lock() noexcept CUPOOL_UNANALYSED {
    if (CUPOOL_UNLIKELY(!lock_.try_lock())) contend();
  }
  CUPOOL_INLINE void unlock() noexcept CUPOOL_UNANALYSED { lock_.unlock(); }

 private:
  CUPOOL_NOINLINE void contend() noexcept CUPOOL_UNANALYSED {
    using clock = std::chrono::steady_clock;
    constexpr std::chrono::nanoseconds shortest{1'000}, longest{64'000};
    for (auto pause = shortest; pause <= longest; pause *= 2) {
      for (const auto until = clock::now() + pause; clock::now() < until;) continue;
      if (lock_.try_lock()) return;
    }
    lock_.lock();
  }

  spin_lock lock_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
