// The cache's vocabulary.
//
//   segment  one allocation from the driver pool
//   block    a piece of a segment; its record is on the host, never in the memory itself
//   heap     carves blocks from the segments that it owns, for one stream
//   epoch    the stretch of a heap's life between two fences
//   stamp    the last epoch in which the heap's stream freed a block of a segment, or allocated the segment
//   fence    an event that tells when the stream's work of an epoch has ended
//   hold     a reason, besides the heap's own stream, why a block cannot be reused yet
#pragma once

#include <cstddef>
#include <cstdint>
#include <cupool/detail/cache/list.hpp>
#include <cupool/detail/cache/start_index.hpp>
#include <memory>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Sizes are counted in multiples of this.
inline constexpr std::size_t granule = 256;
/// Blocks start at multiples of this, as the driver's own do. Textures refuse anything less.
inline constexpr std::size_t block_spacing = 512;
inline constexpr std::size_t mebibyte = std::size_t{1} << 20;
inline constexpr std::size_t largest_small_block = mebibyte;
/// More than any machine maps. Sums of a few such sizes cannot overflow.
inline constexpr std::size_t largest_request = std::size_t{1} << 46;

/// `multiple` is a power of two.
constexpr std::size_t round_up(std::size_t value, std::size_t multiple) noexcept {
  return (value + multiple - 1) & ~(multiple - 1);
}

/// The size of a free block that has room for `size` bytes at `alignment`, wherever it starts.
constexpr std::size_t padded_size(std::size_t size, std::size_t alignment) noexcept {
  return alignment > granule ? size + alignment - granule : size;
}

class heap;
struct segment;

struct alignas(64) block {
  enum class status : std::uint8_t { free, live, held };

  std::uintptr_t address = 0;
  std::size_t size = 0;
  block* lower = nullptr;
  block* upper = nullptr;
  block* next = nullptr;        ///< In its bin if free, in its bucket if live, or among the spare records.
  block** link_here = nullptr;  ///< What points at it in its bin.
  segment* home = nullptr;
  std::uint32_t holds = 0;
  std::uint16_t bin = 0;
  status state = status::held;
  bool padded = false;  ///< While live: its last granule only keeps the next block's spacing.

  [[nodiscard]] std::size_t live_size() const noexcept { return size - (padded ? granule : 0); }

  [[nodiscard]] bool has_room(std::size_t bytes, std::size_t alignment) const noexcept {
    return state == status::free && round_up(address, alignment) + bytes <= address + size;
  }
};

/// Small blocks stay out of large segments, where one of them would pin much memory.
enum class segment_kind : std::uint8_t { small, large, dedicated };

constexpr segment_kind kind_for(std::size_t size) noexcept {
  return size <= largest_small_block ? segment_kind::small : segment_kind::large;
}

struct segment {
  block edge;  ///< Closes the ring of blocks and is never free, so merging needs no bounds check.
  std::uint64_t stamp = 0;
  std::size_t size = 0;
  std::size_t used = 0;  ///< Blocks that are live or held. With none, the segment is idle.
  segment_kind kind = segment_kind::small;
  bool transient = false;   ///< Goes back to the driver as soon as it can.
  std::uint32_t keeps = 0;  ///< While above zero, it must not go back.
  /// Its live blocks' starts, in granules. Made by the first search that needs it, so that other hits are
  /// spared.
  std::unique_ptr<start_index> starts;
  /// While the segment is on its way back to the driver, this links it to the others that are.
  list_link<segment> among_idle;
  list_link<segment> among_owned;
  heap* owner = nullptr;
  std::uintptr_t base = 0;
  std::uint64_t id = 0;

  [[nodiscard]] block& first() const noexcept { return *edge.upper; }
  [[nodiscard]] std::size_t granules_below(std::uintptr_t address) const noexcept {
    return (address - base) / granule;
  }

  template <class Predicate>
  [[nodiscard]] block* find_block(Predicate matches) const {
    for (block* item = edge.upper; item != &edge; item = item->upper) {
      if (matches(*item)) return item;
    }
    return nullptr;
  }

  template <class Function>
  void for_each_block(Function visit) const {
    for (block* item = edge.upper; item != &edge; item = item->upper) visit(*item);
  }
};

}  // namespace detail
CUPOOL_END_NAMESPACE
