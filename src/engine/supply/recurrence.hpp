// Which large sizes a program asks for again and again.
#pragma once

#include <array>
#include <cupool/detail/base/sizes.hpp>
#include <utility>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// A large block can be reused only for its own size, and while it waits it cuts the source's free memory in
/// two. So one is kept only if its size has missed before.
class recent_sizes {
 public:
  /// Notes a miss, and says whether its size is among the recent ones.
  bool recurs(std::size_t size) noexcept {
    std::array<std::size_t, 2>& pair = sizes_[size * fibonacci_hash >> (64 - bucket_bits)];
    if (pair[0] == size) return true;
    return std::exchange(pair[1], std::exchange(pair[0], size)) == size;
  }

 private:
  /// With more, sizes that are drawn at random would recur by chance.
  static constexpr unsigned bucket_bits = 6;

  /// Two in a bucket, so that two sizes in turn cannot hide each other.
  std::array<std::array<std::size_t, 2>, 1 << bucket_bits> sizes_{};
};

}  // namespace detail
CUPOOL_END_NAMESPACE
