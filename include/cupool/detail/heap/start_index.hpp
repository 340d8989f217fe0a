// A set of positions that finds the nearest one below in logarithmic time, and never allocates once made.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cupool/detail/base/abi.hpp>
#include <optional>
#include <vector>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Each level has a bit for each word of the level below that is not zero.
class start_index {
 public:
  explicit start_index(std::size_t positions) {
    do {
      positions = (positions + 63) / 64;
      levels_.emplace_back(positions);
    } while (positions > 1);
  }

  void insert(std::size_t position) noexcept {
    for (std::vector<std::uint64_t>& level : levels_) {
      level[position / 64] |= bit(position);
      position /= 64;
    }
  }

  void erase(std::size_t position) noexcept {
    for (std::vector<std::uint64_t>& level : levels_) {
      level[position / 64] &= ~bit(position);
      if (level[position / 64] != 0) return;
      position /= 64;
    }
  }

  [[nodiscard]] std::optional<std::size_t> at_or_below(std::size_t position) const noexcept {
    for (std::size_t level = 0;; ++level) {
      const std::uint64_t candidates = levels_[level][position / 64] & (2 * bit(position) - 1);
      if (candidates != 0) {
        position = position / 64 * 64 + highest_bit(candidates);
        while (level-- > 0) position = position * 64 + highest_bit(levels_[level][position]);
        return position;
      }
      if (position < 64) return std::nullopt;
      position = position / 64 - 1;
    }
  }

 private:
  static std::uint64_t bit(std::size_t position) noexcept { return std::uint64_t{1} << position % 64; }
  static std::size_t highest_bit(std::uint64_t bits) noexcept { return 63 - __builtin_clzll(bits); }

  std::vector<std::vector<std::uint64_t>> levels_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
