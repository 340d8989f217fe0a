// A set of positions that finds the nearest one below in logarithmic time, and never allocates once made.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cupool/detail/base/abi.hpp>
#include <cupool/detail/base/compiler.hpp>
#include <vector>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Each level has a bit for each word of the level below that is not zero.
class start_index {
 public:
  static constexpr std::size_t none = SIZE_MAX;

  explicit start_index(std::size_t positions);
  ~start_index();

  CUPOOL_SLOW_PATH void insert(std::size_t position) noexcept;
  CUPOOL_SLOW_PATH void erase(std::size_t position) noexcept;
  [[nodiscard]] std::size_t at_or_below(std::size_t position) const noexcept;

 private:
  static std::uint64_t bit(std::size_t position) noexcept { return std::uint64_t{1} << position % 64; }
  static std::size_t highest_bit(std::uint64_t bits) noexcept { return 63 - __builtin_clzll(bits); }

  std::vector<std::vector<std::uint64_t>> levels_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
