// A block under checks: its record, and where its patterns lie.
//
//   base     address                       end()
//   | ...... | guard | the requested bytes | guard |
#pragma once

#include <cupool/checks.hpp>
#include <cupool/detail/base/block_tag.hpp>
#include <cupool/detail/base/extent.hpp>
#include <memory>
#include <optional>

#include "../driver/sweep_kernel.hpp"
#include "checker.hpp"
#include "stack.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Of new and of freed memory. It is NaN in every floating-point type, and -1 in every signed integer.
inline constexpr std::uint32_t poison_pattern = 0xffffffff;
/// NaN too, from 16 bits up. No byte of it is one that programs often write, as they do -1.
inline constexpr std::uint32_t guard_pattern = 0x7ffe7ffe;

/// A multiple of the spacing of blocks, so that a block keeps its alignment. The wider one catches a row too
/// many.
constexpr std::size_t guard_for(std::size_t bytes) noexcept { return bytes < 32 * kibibyte ? 512 : 4096; }

/// One launch, in the order of its stream.
struct launch_mark {
  unsigned long long stream_id;
  std::uint64_t number;
};

/// What a report says of a block. It changes only under its checker's lock.
struct block_origin {
  std::uintptr_t address = 0;
  std::size_t bytes = 0;
  std::uint64_t serial = 0;
  CUstream stream = nullptr, free_stream = nullptr;
  std::string scope;
  call_stack allocated_by, freed_by;

  [[nodiscard]] void* pointer() const noexcept { return reinterpret_cast<void*>(address); }
  [[nodiscard]] std::uintptr_t end() const noexcept { return address + bytes; }
};

struct checked_block : block_origin {
  std::uintptr_t base = 0;
  std::size_t guard = 0;  ///< Zero if no kernel touches the block, so that only a leak is found.
  block_tag tag = block_tag::none;
  bool is_live = true;
  bool is_given_up = false;  ///< Its free has begun.
  bool is_known_leak = false;
  bool is_loose = false;  ///< Of its free.
  /// One thread works on it with no lock, and no other looks at the fields below.
  bool is_in_hand = false;

  /// The launch that writes its patterns. Empty while they are not to be touched.
  std::optional<launch_mark> armed;
  std::optional<launch_mark> last_launch;  ///< Since then.
  unsigned long long lane = 0;             ///< The id of the stream that has allocated it, or freed it.
  bool has_borrowers = false;              ///< Other streams or processes may use it.
  bool was_resized = false;                ///< So `armed` does not poison all of it.
  bool is_poisoned = false;

  [[nodiscard]] void* outer_pointer() const noexcept { return reinterpret_cast<void*>(base); }
  [[nodiscard]] std::size_t outer_bytes() const noexcept { return end() + guard - base; }
  /// As the frameworks have it, which never give one kind the other's memory.
  [[nodiscard]] bool is_small() const noexcept { return bytes <= mebibyte; }

  [[nodiscard]] sweep guards() const noexcept {
    if (base == address) return {end(), guard, 0, 1, guard_pattern};
    return {address - guard, guard, guard + bytes, 2, guard_pattern};
  }

  /// Its bytes from `offset` on. A sample has the first and the last of them.
  [[nodiscard]] sweep body(coverage how, std::size_t offset = 0) const noexcept {
    constexpr std::size_t largest_whole = mebibyte, window = 8 * kibibyte;
    constexpr std::uint32_t windows = 32;
    const std::size_t size = bytes - offset;
    if (how == coverage::every_byte || size <= largest_whole)
      return {address + offset, size, 0, 1, poison_pattern};
    const std::size_t stride = (size - window) / (windows - 1) / 16 * 16;
    return {address + offset, size - stride * (windows - 1), stride, windows, poison_pattern};
  }
};

using block_ptr = std::shared_ptr<checked_block>;

/// A byte of a block's patterns that something has changed.
struct finding {
  block_ptr block;
  std::uintptr_t address;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
