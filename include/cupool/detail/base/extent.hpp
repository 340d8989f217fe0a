// A stretch of addresses, and the steps in which pages are mapped.
#pragma once

#include <cstdint>
#include <cupool/detail/base/sizes.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

struct extent {
  std::uintptr_t base = 0;
  std::size_t size = 0;

  [[nodiscard]] constexpr std::uintptr_t end() const noexcept { return base + size; }
};

/// The driver maps multiples of this, at multiples of it.
inline constexpr std::size_t zone = 2 * mebibyte;

/// Including those that it covers in part.
constexpr std::size_t zones_in(extent span) noexcept {
  return (span.end() - 1) / zone - span.base / zone + 1;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
