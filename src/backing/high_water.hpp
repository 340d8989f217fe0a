// A peak that several threads raise.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cupool/detail/base/abi.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class high_water {
 public:
  /// Returns the peak.
  std::size_t raise_to(std::size_t now) noexcept {
    std::size_t before = bytes_;
    while (before < now && !bytes_.compare_exchange_weak(before, now)) continue;
    return std::max(before, now);
  }

  void reset() noexcept { bytes_ = 0; }

 private:
  std::atomic<std::size_t> bytes_{0};
};

}  // namespace detail
CUPOOL_END_NAMESPACE
