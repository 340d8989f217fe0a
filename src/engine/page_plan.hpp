// Where a heap should map for a block, and which of its pages should move there.
#pragma once

#include <optional>

#include "page_release.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

struct page_plan {
  std::uintptr_t base = 0;  ///< Zero for anywhere.
  std::vector<free_stretch> moved;
  std::size_t new_bytes = 0;
};

/// The free block below a hole, or null.
inline block* tail_of(const segment& below) noexcept {
  return below.is_run && below.edge.lower->state == block::status::free ? below.edge.lower : nullptr;
}

/// What is left to map for `size` bytes in the hole above a segment. Empty if that is too small.
inline std::optional<std::size_t> left_to_map(const segment& below, extent hole, std::size_t size) noexcept {
  const block* const free = tail_of(below);
  const std::size_t rest = saturating_minus(size, free != nullptr ? free->size : 0);
  return hole.size >= rest + largest_page ? std::optional{rest} : std::nullopt;
}

/// Whether mapping alone can put `size` free bytes right above a live block in a run. Needs its heap's lock.
inline bool has_hole_above(const cache_state& cache, const block& item, std::size_t size) {
  const segment& run = *item.parent;
  if (item.upper != &run.edge && item.upper != tail_of(run)) return false;
  const std::vector<extent> holes = cache.pages->addresses.holes();
  return std::any_of(holes.begin(), holes.end(), [&](extent hole) {
    return hole.base == run.span().end() && left_to_map(run, hole, size).has_value();
  });
}

/// For a free block of `size`. It uses the hole above `only`, or with null the one above any of the heap's
/// segments that leaves the least to map. Beyond `headroom`, it creates pages only if it has none to move.
inline page_plan plan_pages(cache_state& cache, stream_heap& own, std::size_t size, std::size_t headroom,
                            const segment* only) CUPOOL_LOCKED CUPOOL_REQUIRES(own.lock) {
  page_plan made;
  const block* tail = nullptr;
  std::size_t needed = size;
  for (const extent hole : cache.pages->addresses.holes()) {
    const segment* const below = cache.store.containing(hole.base - 1);
    if (below == nullptr || &owner_of(*below) != &own || (only != nullptr && below != only)) continue;
    const std::optional<std::size_t> rest = left_to_map(*below, hole, size);
    if (!rest || (made.base != 0 && *rest >= needed)) continue;
    made.base = hole.base;
    tail = tail_of(*below);
    needed = *rest;
  }
  made.moved = free_pages_of(cache, own, saturating_minus(needed, headroom), tail);
  for (const free_stretch& pages : made.moved) needed = saturating_minus(needed, pages.span.size);
  made.new_bytes = round_up(needed, zone);
  return made;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
