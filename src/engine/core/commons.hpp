// The commons of a pool that cuts runs: its finished memory, in which neighbours merge whichever stream freed
// them. No hit looks there, so the pool's mutex is enough to read its blocks.
#pragma once

#include <utility>
#include <vector>

#include "pool_lock.hpp"
#include "runs.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Joins the runs that retired heaps have left there.
inline void join_bequests(cache_core& cache) noexcept CUPOOL_LOCKED {
  if (cache.heaps.bequests().empty()) return;
  stream_heap& commons = cache.heaps.commons();
  const heap_lock lock{commons};
  for (const std::uintptr_t address : std::exchange(cache.heaps.bequests(), {})) {
    segment* const run = cache.store.containing(address);
    if (run != nullptr && &owner_of(*run) == &commons) join_neighbours(cache, commons, *run);
  }
}

/// Moves the finished free memory of a heap's runs to the commons. Says whether there was any.
inline bool sweep(cache_core& cache, stream_heap& from) CUPOOL_LOCKED {
  stream_heap& commons = cache.heaps.commons();
  if (&from == &commons || from.runs() == 0) return false;
  poll_fences(from);
  const heap_lock lock{from};
  std::vector<free_stretch> finished = stretches_of(from, from.finished_epoch(), 1);
  if (finished.empty()) return false;
  const heap_lock also{commons};
  hand_over(cache, from, std::move(finished), commons, 0);
  return true;
}

/// Turns the idle segments that were cut from runs into runs again. Says whether there were any.
inline bool dissolve_idle_segments(cache_core& cache) noexcept CUPOOL_LOCKED {
  bool any = false;
  for (stream_heap& item : cache.heaps.all()) {
    if (item.role == heap_role::lane || item.segments().size() == item.runs()) continue;
    if (item.is_loose) poll_fences(item);
    const heap_lock lock{item};
    for (segment& idle : item.blocks().idle_segments()) {
      if (!idle.from_runs() || (item.is_loose && !item.has_finished_with(idle))) continue;
      dissolve(cache, item, idle);
      any = true;
    }
  }
  return any;
}

/// Gives the commons all that it can have. A page or an allocation can lie in the memory of several heaps.
inline void sweep_all(cache_core& cache) CUPOOL_LOCKED {
  for (stream_heap& item : cache.heaps.all()) poll_fences(item);  // Each can drop holds in any other.
  dissolve_idle_segments(cache);
  for (stream_heap& item : cache.heaps.all()) sweep(cache, item);
  // A join that found no host memory has left two runs apart.
  for (const segment& owned : cache.heaps.commons().segments()) {
    if (owned.is_run()) cache.heaps.bequests().push_back(owned.base);
  }
  join_bequests(cache);
}

inline std::size_t free_bytes_in_commons(cache_core& cache) noexcept CUPOOL_LOCKED {
  stream_heap& commons = cache.heaps.commons();
  const heap_lock lock{commons};
  return commons.blocks().free_run_bytes();
}

/// The most that could be live after any number of hits.
inline std::size_t bytes_outside_commons(cache_core& cache) noexcept CUPOOL_LOCKED {
  return cache.store.counted_bytes() - free_bytes_in_commons(cache);
}

/// What the heaps may still take from the commons, or from new pages. The commons keeps whatever the pool has
/// beyond its capacity, so that no hit can make the live bytes pass that.
inline std::size_t room_in_heaps(cache_core& cache) noexcept CUPOOL_LOCKED {
  if (cache.store.capacity == SIZE_MAX) return SIZE_MAX;
  return saturating_minus(cache.store.present_capacity(), bytes_outside_commons(cache));
}

/// Gives the commons memory that has just been made, for which `record` was ready. If that throws, the memory
/// goes back.
inline void add_to_commons(pool_lock& lock, segment_store::map::node_type record, extent made) CUPOOL_LOCKED {
  cache_core& cache = lock.cache;
  record.mapped().base = made.base;
  record.mapped().size = made.size;
  try {
    stream_heap& commons = cache.heaps.commons();
    const heap_lock locked{commons};
    commons.blocks().prepare_to_add();
    join_neighbours(cache, commons, open_run(cache, commons, std::move(record)));
  } catch (...) {
    lock.unlocked([&] { cache.source->release(made, nullptr); });
    throw;
  }
}

/// Returns stretches of the commons to the source at the next flush. Each is whole pages, or one allocation.
inline void give_back_stretches(pool_lock& lock, const std::vector<free_stretch>& unwanted) CUPOOL_LOCKED {
  stream_heap& commons = lock.cache.heaps.commons();
  const heap_lock locked{commons};
  for (const free_stretch& stretch : unwanted) {
    segment& run = isolate(lock.cache, commons, *stretch.within, stretch.span);
    commons.blocks().withhold(run);
    lock.give_back(run, nullptr);
  }
}

}  // namespace detail
CUPOOL_END_NAMESPACE
