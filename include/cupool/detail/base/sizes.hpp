// Units, and the limits on every size.
#pragma once

#include <cstddef>
#include <cupool/detail/base/abi.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline constexpr std::size_t kibibyte = std::size_t{1} << 10;
inline constexpr std::size_t mebibyte = std::size_t{1} << 20;
/// Sizes are counted in multiples of this.
inline constexpr std::size_t granule = 256;
/// More than any machine maps. Sums of a few such sizes cannot overflow.
inline constexpr std::size_t largest_request = std::size_t{1} << 46;

/// 2^64 over the golden ratio. The top bits of a product with it are a good hash of evenly spaced addresses.
inline constexpr std::size_t fibonacci_hash = 0x9e3779b97f4a7c15;

constexpr std::size_t saturating_minus(std::size_t value, std::size_t less) noexcept {
  return value > less ? value - less : 0;
}

/// `multiple` is a power of two.
constexpr std::size_t round_up(std::size_t value, std::size_t multiple) noexcept {
  return (value + multiple - 1) & ~(multiple - 1);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
