// The walks through an index of starts.

#include <cupool/detail/heap/start_index.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

start_index::start_index(std::size_t positions) {
  do {
    positions = (positions + 63) / 64;
    levels_.emplace_back(positions);
  } while (positions > 1);
}

start_index::~start_index() = default;

void start_index::insert(std::size_t position) noexcept {
  for (std::vector<std::uint64_t>& level : levels_) {
    level[position / 64] |= bit(position);
    position /= 64;
  }
}

void start_index::erase(std::size_t position) noexcept {
  for (std::vector<std::uint64_t>& level : levels_) {
    level[position / 64] &= ~bit(position);
    if (level[position / 64] != 0) return;
    position /= 64;
  }
}

std::size_t start_index::at_or_below(std::size_t position) const noexcept {
  for (std::size_t level = 0;; ++level) {
    const std::uint64_t candidates = levels_[level][position / 64] & (2 * bit(position) - 1);
    if (candidates != 0) {
      position = position / 64 * 64 + highest_bit(candidates);
      while (level-- > 0) position = position * 64 + highest_bit(levels_[level][position]);
      return position;
    }
    if (position < 64) return none;
    position = position / 64 - 1;
  }
}

}  // namespace detail
CUPOOL_END_NAMESPACE
