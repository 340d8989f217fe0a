// Waiting for a spin lock.

#include <chrono>
#include <cupool/detail/base/spin_lock.hpp>
#include <thread>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

void spin_lock::contend() noexcept {
  constexpr unsigned spins = 1000;   // Longer than any hit holds the lock.
  constexpr unsigned yields = 1000;  // After these it sleeps, so that a holder of lower priority gets to run.
  for (unsigned tries = 0;
       taken_.load(std::memory_order_relaxed) || taken_.exchange(true, std::memory_order_acquire); ++tries) {
    if (tries > spins + yields) {
      std::this_thread::sleep_for(std::chrono::microseconds{20});
    } else if (tries > spins) {
      std::this_thread::yield();
    }
  }
}

}  // namespace detail
CUPOOL_END_NAMESPACE
