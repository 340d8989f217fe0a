// A pool's mutex. It counts its holders, so that the simulated driver can refuse a blocking call from one.
#pragma once

#include <cupool/detail/abi.hpp>
#include <mutex>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class pool_mutex {
 public:
  void lock() {
    mutex_.lock();
    ++held_;
  }

  void unlock() noexcept {
    --held_;
    mutex_.unlock();
  }

  /// Whether the calling thread holds that of any pool.
  [[nodiscard]] static bool any_held() noexcept { return held_ != 0; }

 private:
  static inline thread_local int held_ = 0;

  std::mutex mutex_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
