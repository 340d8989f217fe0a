// A lock for sections of a few dozen instructions: one atomic exchange, where a mutex costs two.
#pragma once

#include <atomic>
#include <cupool/detail/base/abi.hpp>
#include <cupool/detail/base/annotations.hpp>
#include <cupool/detail/base/compiler.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class CUPOOL_LOCKABLE spin_lock {
 public:
  CUPOOL_INLINE void lock() noexcept CUPOOL_ACQUIRES() CUPOOL_UNANALYSED {
    if (CUPOOL_UNLIKELY(taken_.exchange(true, std::memory_order_acquire))) contend();
  }

  [[nodiscard]] CUPOOL_INLINE bool try_lock() noexcept CUPOOL_UNANALYSED {
    return !taken_.exchange(true, std::memory_order_acquire);
  }

  CUPOOL_INLINE void unlock() noexcept CUPOOL_RELEASES() CUPOOL_UNANALYSED {
    taken_.store(false, std::memory_order_release);
  }

 private:
  CUPOOL_SLOW_PATH void contend() noexcept;

  std::atomic<bool> taken_{false};
};

}  // namespace detail
CUPOOL_END_NAMESPACE
