// Where to map for a request, and which free pages should move there.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "districts.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Whole pages in the heap's free blocks, until they make `enough`. A new hole keeps blocks from merging, so
/// those at the ends of runs come first. Among equals the highest do, which leaves the older addresses as
/// they are.
inline std::vector<free_stretch> free_pages_of(cache_core& cache, stream_heap& owner, std::size_t enough,
                                               const std::vector<block*>& except = {}) CUPOOL_LOCKED
    CUPOOL_REQUIRES(owner.lock) {
  std::vector<free_stretch> found;
  if (enough == 0) return found;
  std::vector<block*> blocks;
  owner.blocks().search_runs(zone, [&](block& roomy) {
    if (std::count(except.begin(), except.end(), &roomy) == 0) blocks.push_back(&roomy);
    return false;
  });
  const auto rank = [](const block* item) {
    return std::pair{item->lower == &item->parent->edge || item->upper == &item->parent->edge, item->address};
  };
  std::sort(blocks.begin(), blocks.end(), [&](const block* a, const block* b) { return rank(a) > rank(b); });
  for (auto roomy = blocks.begin(); roomy != blocks.end() && enough != 0; ++roomy) {
    const extent pages = cache.can.remapper->whole_pages_in((*roomy)->span(), enough);
    if (pages.size != 0) found.push_back({*roomy, pages});
    enough = saturating_minus(enough, pages.size);
  }
  return found;
}

/// It holds for as long as the request's heap stays locked.
struct page_plan {
  std::uintptr_t base = 0;     ///< The start of a hole, or zero for anywhere.
  std::vector<block*> beside;  ///< The free blocks right below that, with which the request's memory begins.
  std::size_t rest = 0;        ///< What the request needs beyond those.
  bool closes = false;         ///< `rest` is all of the hole, and the free block above it is among `beside`.
  std::vector<free_stretch> moved;
  std::size_t new_bytes = 0;
};

/// Closing a hole lets the free memory on its two sides merge, but takes pages that add up to just its size.
enum class holes { open, open_or_closed };

/// Chooses the hole in the request's district that leaves the least to map, or the one above its growing
/// block. Needs the lock of the request's heap.
inline page_plan choose_hole(run_request& wanted, const districts& map, holes left) CUPOOL_LOCKED {
  cache_core& cache = wanted.current.cache;
  page_plan best;
  best.rest = wanted.size;
  const std::uintptr_t only = wanted.grown != nullptr ? wanted.reach_above_grown() : 0;
  for (const extent hole : cache.can.remapper->addresses.holes()) {
    if (only != 0 ? hole.base != only : map.below(hole.base) != districts::of(wanted)) continue;
    const segment* const below = cache.store.containing(hole.base - 1);
    std::vector<block*> tail = below != nullptr ? wanted.free_blocks_below(*below) : std::vector<block*>{};
    std::size_t rest = saturating_minus(wanted.size, tail.empty() ? 0 : hole.base - tail.back()->address);
    // Pages that move can add up to more than is needed.
    const bool closes = hole.size < rest + 2 * largest_page_of(cache);
    if (closes) {
      const segment* const above = cache.store.containing(hole.end());
      block* const head = above != nullptr ? wanted.free_block_at_start_of(*above) : nullptr;
      if (left == holes::open || hole.size + (head != nullptr ? head->size : 0) < rest) continue;
      if (head != nullptr) tail.push_back(head);
      rest = hole.size;
    }
    if (best.base == 0 || rest < best.rest) best = {hole.base, std::move(tail), rest, closes, {}, 0};
  }
  return best;
}

/// Beyond `headroom`, it creates pages only if it has none to move.
inline page_plan plan_pages(run_request& wanted, stream_heap& own, const districts& map, std::size_t headroom,
                            holes left = holes::open_or_closed) CUPOOL_LOCKED CUPOOL_REQUIRES(own.lock) {
  cache_core& cache = wanted.current.cache;
  page_plan made = choose_hole(wanted, map, wanted.grown == nullptr ? left : holes::open);
  const std::size_t to_move = saturating_minus(made.rest, headroom / zone * zone);
  {
    stream_heap& commons = cache.heaps.commons();
    const heap_lock lock{commons};
    made.moved = free_pages_of(cache, commons, to_move, made.beside);
  }
  if (!wanted.takes_only_finished()) {
    for (const free_stretch& pages :
         free_pages_of(cache, own, saturating_minus(to_move, bytes_of(made.moved)), made.beside))
      made.moved.push_back(pages);
  }
  if (made.closes && (bytes_of(made.moved) > made.rest || made.rest - bytes_of(made.moved) > headroom))
    return plan_pages(wanted, own, map, headroom, holes::open);
  made.new_bytes = round_up(saturating_minus(made.rest, bytes_of(made.moved)), zone);
  return made;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
