// Random choices that are the same with every standard library.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <random>
#include <utility>
#include <vector>

namespace cupool::patterns {

inline constexpr std::size_t KiB = 1024;
inline constexpr std::size_t MiB = 1024 * KiB;

class draw {
 public:
  explicit draw(std::uint64_t seed) : bits_{seed} {}

  std::size_t below(std::size_t end) { return bits_() % end; }
  bool one_in(std::size_t odds) { return odds != 0 && below(odds) == 0; }

  /// Each doubling is equally likely.
  std::size_t between(std::size_t least, std::size_t most) {
    const double share = std::ldexp(static_cast<double>(bits_() >> 11), -53);
    const auto low = static_cast<double>(least);
    return static_cast<std::size_t>(low * std::pow(static_cast<double>(most) / low, share));
  }

  template <class Item>
  Item take_from(std::vector<Item>& items) {
    std::swap(items[below(items.size())], items.back());
    Item taken = std::move(items.back());
    items.pop_back();
    return taken;
  }

 private:
  std::mt19937_64 bits_;
};

}  // namespace cupool::patterns
