// The three kinds of memory.
#pragma once

#include <cstdint>
#include <cupool/detail/base/abi.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// The numbers are part of the sharing protocol. `none` is only for a record that has not been filled in.
enum class memory_kind : std::uint8_t { none = 0, device = 1, pinned = 2, managed = 3 };

constexpr const char* name_of(memory_kind kind) noexcept {
  return kind == memory_kind::device ? "device" : kind == memory_kind::pinned ? "pinned" : "managed";
}

}  // namespace detail
CUPOOL_END_NAMESPACE
