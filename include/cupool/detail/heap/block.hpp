// The records of the allocation algorithm. They are on the host, never in the memory itself.
//
//   segment  a range of addresses that came from the source in one piece
//   block    a piece of a segment: live, free, or withheld (freed, but not to be reused yet)
//   idle     of a segment: all of it is one free block
//   stamp    a number on each block, which splits copy and merges take the newer of
//   run      a segment that can be cut at any free byte, and joined to its neighbours
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cupool/detail/base/block_tag.hpp>
#include <cupool/detail/base/extent.hpp>
#include <cupool/detail/base/list.hpp>
#include <cupool/detail/heap/start_index.hpp>
#include <memory>
#include <vector>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Blocks start at multiples of this, as the driver's own do. Textures refuse anything less.
inline constexpr std::size_t block_spacing = 512;
/// Blocks up to this size share segments with no larger ones.
inline constexpr std::size_t largest_small_block = mebibyte;

/// Outside runs, a larger block has a segment of its own, since a live block keeps all of its segment from
/// going back.
inline constexpr std::size_t largest_medium_block = 8 * mebibyte;

/// The size of a free block that has room for `size` bytes at `alignment`, wherever it starts.
constexpr std::size_t padded_size(std::size_t size, std::size_t alignment) noexcept {
  return alignment > granule ? size + alignment - granule : size;
}

class heap;
struct segment;

struct alignas(64) block {
  enum class status : std::uint8_t { free, live, withheld };

  std::uintptr_t address = 0;
  std::size_t size = 0;
  block* lower = nullptr;
  block* upper = nullptr;
  block* next = nullptr;  ///< In its bin if free, in its bucket if live, or among the spare records.
  union {
    block** link_here = nullptr;  ///< While free: what points at it in its bin.
    // Otherwise. The heap only sets these to zero.
    __extension__ struct {
      std::uint32_t hold_count;
      block_tag tag;  ///< While live.
    };
  };
  segment* parent = nullptr;
  std::uint32_t stamp = 0;  ///< Read it with `heap::stamp_of`.
  std::uint16_t bin = 0;
  status state = status::withheld;
  bool padded = false;  ///< While live: its last granule only keeps the next block's spacing.

  [[nodiscard]] std::size_t live_size() const noexcept { return size - (padded ? granule : 0); }
  [[nodiscard]] extent span() const noexcept { return {address, size}; }
  [[nodiscard]] void* pointer() const noexcept { return reinterpret_cast<void*>(address); }

  [[nodiscard]] bool has_room(std::size_t bytes, std::size_t alignment) const noexcept {
    return state == status::free && round_up(address, alignment) + bytes <= address + size;
  }
};
static_assert(sizeof(block) == 64,
              "with many live blocks, a hit costs a cache miss for each line that it reads");

enum class segment_kind : std::uint8_t {
  small,
  medium,
  large,  ///< A hit takes only all of it.
  run,    ///< For all but small blocks. It never counts among the idle or touched segments.
  whole,  ///< Has one block, which is never split, and never handed out again.
};

enum class segment_origin : std::uint8_t {
  source,    ///< It came in one piece, and goes back so.
  runs,      ///< It is a run, or was cut from one.
  group,     ///< A graph group has mapped it.
  overflow,  ///< It was mapped for a request that had found no room.
};

struct segment {
  block edge;  ///< Closes the ring of blocks and is never free, so merging needs no bounds check.
  std::size_t size = 0;
  std::size_t used = 0;  ///< Blocks that are live or withheld.
  std::size_t withheld = 0;
  std::size_t free_bytes = 0;
  std::uint64_t touched =
      0;  ///< The heap's stamp when a block of it was last freed, or it ceased to be idle.
  segment_kind kind = segment_kind::small;
  segment_origin origin = segment_origin::source;

  // The heap reads none of these three, nor `id` and `birth`.
  bool transient = false;          ///< Goes back to the source as soon as it can.
  bool one_off = false;            ///< Unlikely to be reused, so it goes back if its heap's stream frees it.
  std::uint32_t export_count = 0;  ///< While above zero, another process may have it mapped.
  /// Its live blocks' starts, in granules. Made by the first search that needs it, so that other hits are
  /// spared.
  std::unique_ptr<start_index> starts;
  /// If it is from runs, one for each zone that it touches, or none in a heap that has only finished memory.
  /// Only a run's are current: a free block there can be so large that its own stamp, which every merge
  /// renews, would never get old.
  std::vector<std::uint64_t> stamps;
  /// While the segment is on its way back to the source, this links it to the others that are.
  list_link<segment> among_idle;
  list_link<segment> among_owned;
  heap* owner = nullptr;
  std::uintptr_t base = 0;
  extent allocation;           ///< Of runs that cannot be remapped: the source's allocation that it lies in.
  std::size_t host_bytes = 0;  ///< Of overflow: so much of its top is not device memory.
  std::uint64_t id = 0;
  std::uint64_t birth =
      0;  ///< Its first stamp, if a fence followed at once and it has not changed heaps. Or zero.

  [[nodiscard]] extent span() const noexcept { return {base, size}; }
  [[nodiscard]] bool is_run() const noexcept { return kind == segment_kind::run; }
  [[nodiscard]] bool from_runs() const noexcept { return origin == segment_origin::runs; }
  [[nodiscard]] bool for_group() const noexcept { return origin == segment_origin::group; }
  /// It has pages of its own, which only its heap may use.
  [[nodiscard]] bool is_mapped_alone() const noexcept {
    return for_group() || origin == segment_origin::overflow;
  }
  /// What counts against a limit.
  [[nodiscard]] std::size_t counted_bytes() const noexcept { return size - host_bytes; }
  [[nodiscard]] std::size_t host_bytes_in(extent part) const noexcept {
    return std::min(part.size, saturating_minus(part.end(), base + counted_bytes()));
  }
  [[nodiscard]] std::size_t zone_of(std::uintptr_t address) const noexcept {
    return address / zone - base / zone;
  }

  [[nodiscard]] std::uint64_t newest_zone_stamp(extent part) const noexcept {
    if (stamps.empty()) return 0;
    const std::uint64_t* const first = &stamps[zone_of(part.base)];
    return *std::max_element(first, first + zones_in(part));
  }
  [[nodiscard]] std::uint64_t newest_zone_stamp() const noexcept { return newest_zone_stamp(span()); }
  [[nodiscard]] bool idle() const noexcept { return used == 0; }
  [[nodiscard]] bool has_live_blocks() const noexcept { return used != withheld; }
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

/// Records that are not in use, linked by `next`.
class record_stack {
 public:
  [[nodiscard]] std::size_t size() const noexcept { return size_; }

  void push(block& record) noexcept {
    record.next = top_;
    top_ = &record;
    ++size_;
  }

  block& pop() noexcept {
    CUPOOL_ASSERT(top_ != nullptr);  // Records are reserved before anything is changed.
    block& record = *top_;
    top_ = record.next;
    --size_;
    return record;
  }

 private:
  block* top_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
