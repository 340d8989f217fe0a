// Counting elements without overflow, for every typed adapter.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cupool/detail/base/abi.hpp>
#include <stdexcept>
#include <string>
#include <type_traits>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

[[noreturn]] inline void throw_too_many(std::size_t count, std::size_t element_size) {
  throw std::invalid_argument{"cupool: cannot allocate " + std::to_string(count) + " elements of " +
                              std::to_string(element_size) + " bytes: the size overflows above " +
                              std::to_string(SIZE_MAX / element_size) + " elements"};
}

/// The size of `count` elements. Throws `std::invalid_argument` if it overflows.
template <class T>
std::size_t bytes_of(std::size_t count) {
  if (count > SIZE_MAX / sizeof(T)) throw_too_many(count, sizeof(T));
  return count * sizeof(T);
}

template <class Integer>
constexpr bool is_negative([[maybe_unused]] Integer value) noexcept {
  if constexpr (std::is_signed_v<Integer>) {
    return value < 0;
  } else {
    return false;
  }
}

/// Throws `std::invalid_argument` unless an array with these extents lies within `count` elements.
template <class... Extents>
void require_shape_fits(std::size_t count, Extents... extents) {
  std::size_t product = 1;
  const bool negative = (is_negative(extents) || ...);
  if (!negative && !(__builtin_mul_overflow(product, extents, &product) || ...) && product <= count) return;

  std::string shape;
  ((shape += (shape.empty() ? "" : " x ") + std::to_string(extents)), ...);
  throw std::invalid_argument{"cupool: cannot view " + std::to_string(count) + " elements as " + shape};
}

}  // namespace detail
CUPOOL_END_NAMESPACE
