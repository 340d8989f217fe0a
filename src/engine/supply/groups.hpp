// Graph groups: the large blocks of their captures, and what becomes of those at their free.
#pragma once

#include "../../backing/scratch.hpp"
#include "supplier.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline std::shared_ptr<scratch_group> make_group(cache_core& cache) CUPOOL_UNLOCKED {
  return cache.can.scratch != nullptr && cache.settings.caching ? std::make_shared<scratch_group>() : nullptr;
}

/// With a null group, it only checks the call, so that a mistake shows on every pool.
inline void join_group(cache_core& cache, const std::shared_ptr<scratch_group>& group,
                       CUstream handle) CUPOOL_UNLOCKED {
  constexpr const char* action = "join a graph group";
  require_driver_usable();
  const driver_scope scope{cache.source->service};
  const stream_identity stream = identify(handle);
  if (!stream.capturing()) refuse(action, "the stream is not capturing, or its capture has been invalidated");
  const pool_guard guard{cache};
  graph_memory& graph = cache.graphs.of(stream);
  if (graph.scratch && graph.scratch->group == group) return;
  if (graph.scratch) refuse(action, "this capture has joined another group of the pool");
  if (!graph.lanes.empty()) refuse(action, "this capture has allocated from the pool already: join first");
  if (!group) return;
  graph.scratch = std::make_shared<graph_scratch>(group, *cache.can.scratch);
}

/// Under a limit, memory that the pool keeps idle must not stand in a group's way. Releases the mutex.
inline void make_room_for_group(pool_lock& lock, supplier& supplies, std::size_t bytes) CUPOOL_LOCKED {
  if (lock.cache.store.room() >= bytes) return;
  give_back_finished(lock);
  supplies.release(lock, saturating_minus(bytes, lock.cache.store.room()), waiting::forbidden);
  lock.flush();
}

/// Zero if there is no room.
inline std::uintptr_t map_alone(cache_core& cache, std::size_t bytes) CUPOOL_UNLOCKED {
  const std::uintptr_t base = cache.can.scratch->addresses.claim_lowest(bytes);
  return base != 0 && cache.can.scratch->fill(base, {{}, bytes, bytes}) ? base : 0;
}

/// Serves a large request in a group's capture from a page of its own. Null for any other, or with no room.
inline void* allocate_for_group(attempt& current, supplier& supplies) CUPOOL_LOCKED {
  cache_core& cache = current.cache;
  const request& wanted = current.wanted;
  if (!current.in_capture() || !current.own_heap().graph->scratch || current.kind() != segment_kind::large)
    return nullptr;
  const profiler_range range{"map pages"};
  const std::size_t size = round_up(wanted.padded(), zone);
  make_room_for_group(current.lock, supplies, size);
  if (size > cache.store.room()) return nullptr;
  segment_store::map::node_type record = cache.store.blank();
  segment& fresh = record.mapped();
  fresh.size = size;
  fresh.kind = segment_kind::large;
  fresh.origin = segment_origin::group;
  {
    const segment_store::transit counted{cache.store, size};
    fresh.base = current.lock.unlocked([&] { return map_alone(cache, size); });
  }
  if (fresh.base == 0) return nullptr;
  stream_heap& lane = current.own_heap();  // It lasts as long as its capture.
  const extent mapped = fresh.span();
  try {
    const heap_lock locked{lane};
    lane.blocks().prepare_to_add();
    return lane.blocks()
        .add(cache.store.insert(std::move(record)), 0, wanted.size(), wanted.alignment)
        .pointer();
  } catch (...) {
    current.lock.unlocked([&] { cache.can.scratch->unmap(mapped); });
    throw;
  }
}

/// For such a segment that has just become idle in its lane. Unless that is refused, the cache forgets it.
inline page_map::replacement share_with_group(pool_lock& lock, supplier& supplies,
                                              segment& idle) noexcept CUPOOL_LOCKED {
  cache_core& cache = lock.cache;
  const profiler_range range{"map pages"};
  stream_heap& lane = owner_of(idle);
  const std::shared_ptr<graph_scratch> scratch = lane.graph->scratch;
  const graph_scratch::lifetime when{&lane, idle.id, cache.store.last_id()};
  const extent span = idle.span();
  {
    const heap_lock locked{lane};
    lane.blocks().withhold(idle);
  }
  try {
    make_room_for_group(lock, supplies, span.size);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the group may have enough as it is.
  }
  cache.store.begin_return(idle);
  page_map::replacement outcome = page_map::replacement::refused;
  {
    const std::size_t room = std::min(span.size, cache.store.room());
    const segment_store::transit counted{cache.store, room};
    outcome = lock.unlocked([&] { return scratch->share(span, when, room); });
  }
  stream_heap& owner = owner_of(idle);
  const heap_lock locked{owner};
  if (outcome == page_map::replacement::refused) {
    cache.store.cancel_return(idle);
    owner.blocks().reinstate(idle.first());
  } else {
    owner.blocks().remove(idle);
    cache.store.end_return(idle);
  }
  return outcome;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
