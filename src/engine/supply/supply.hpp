// A miss: the request's own heap first, and then the pool's supplier.
#pragma once

#include <algorithm>

#include "context_fence.hpp"
#include "groups.hpp"
#include "search.hpp"
#include "supplier.hpp"
#include "uncached.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Whether a producer has so little that it would keep asking its consumer's fences for the same few blocks.
inline bool is_cramped(const attempt& current) CUPOOL_LOCKED {
  if (current.eager_heap() == nullptr || current.kind() != segment_kind::small) return false;
  stream_heap& producer = current.own_heap();
  const std::size_t enough = std::min(largest_small_segment, current.wanted.size() * most_blocks_in_segment);
  if (producer.owned_bytes(segment_kind::small) >= enough || has_surplus(current.cache)) return false;
  const heap_lock lock{producer};
  return producer.blocks().allocations() >= most_blocks_in_segment;
}

/// The usual miss. Null if the pool or the machine is full.
inline void* find_or_grow(attempt& current, supplier& supplies) CUPOOL_LOCKED {
  cache_core& cache = current.cache;
  // Without runs, a loose heap can give the source nothing back before a context fence. Nor can it get within
  // a lowered limit.
  if ((!cache.cuts_runs || cache.gauge.is_metered()) && is_worth_a_context_fence(cache, nullptr))
    fence_contexts_in(current);
  const bool had_holds = cache.heaps.books().held_bytes != 0;
  const ledger::selection donors = collect_some(current.lock);
  if (bypasses_cache(current)) {
    current.flush();  // What is going back makes room.
    return allocate_uncached(current);
  }
  stream_heap& own = current.own_heap();
  own.missed_after_donating = own.has_donated;
  if (current.in_capture()) graph_set::accept_handovers(own, *current.wanted.stream);
  if (void* found = had_holds && is_cramped(current) ? nullptr : take_from_own_heap(current)) return found;
  if (void* found = allocate_for_group(current, supplies)) return found;
  return supplies.supply(current, donors);
}

/// Polls and fences every stream that it can, and lets the supplier do all that it can.
inline void* search_everywhere(attempt& current, supplier& supplies) CUPOOL_LOCKED {
  if (stream_heap* const eager = current.eager_heap()) current.lock.fence(*eager);
  current.flush();
  for (stream_heap& item : current.cache.heaps.all()) {
    poll_fences(item);
    request_fence(item);
  }
  collect(current.lock);
  return supplies.supply_at_exhaustion(current);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
