// Taking back what has become free, and returning segments to the source. Nothing here waits for user work,
// or releases the pool's mutex: segments reach the source at the lock's next flush.
#pragma once

#include <cupool/detail/cache/pool_lock.hpp>
#include <vector>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Returns those idle segments of `from` that `choose` accepts, and gives their size. They go on the stream
/// of `via`, which may then include its own unfinished ones, or else on no stream.
///
/// On that stream, the source can reuse them for its next request. But others get them only behind its work,
/// which would make them wait in a pool that is full. So a pool with a limit keeps its finished segments off
/// it.
template <class Choose>
std::size_t give_back(pool_lock& lock, stream_heap& from, stream_heap* via, Choose choose) CUPOOL_LOCKED {
  if (from.role == heap_role::lane) return 0;
  if (via != nullptr && !via->stream_takes_returns()) via = nullptr;
  const bool limited = lock.cache.settings.capacity != SIZE_MAX;
  std::size_t returned = 0;
  const heap_lock locked{from};
  for (segment& idle : from.blocks().idle_segments()) {
    const bool finished = from.has_finished_with(idle.first());
    if (idle.export_count != 0 || (&from != via && !finished) || !choose(idle)) continue;
    from.blocks().withhold(idle);
    lock.give_back(idle, limited && finished ? nullptr : via);
    returned += idle.size;
  }
  return returned;
}

inline void give_back_transient(pool_lock& lock, stream_heap& from) CUPOOL_LOCKED {
  if (lock.cache.store.has_transient())
    give_back(lock, from, nullptr, [](segment& idle) { return idle.transient; });
}

/// Drops the holds whose fences have completed and whose graphs are gone, in up to `most` heaps. Returns the
/// heaps that it looked at.
inline std::vector<stream_heap*> collect(pool_lock& lock, std::size_t most = SIZE_MAX) CUPOOL_LOCKED {
  cache_state& cache = lock.cache;
  cache.graphs.collect();
  std::vector<stream_heap*> visited = cache.heaps.next_active(most);
  for (stream_heap* item : visited) {
    if (!item->holds.empty()) poll_fences(*item);
  }
  for (stream_heap* item : visited) {
    if (item->role == heap_role::retired || (cache.store.has_transient() && has_idle_segments(*item)))
      poll_fences(*item);
    cache.heaps.tidy(*item);
  }
  for (stream_heap* item : visited) give_back_transient(lock, *item);
  return visited;
}

/// Polls every heap, then returns finished idle segments until only `keep` bytes of segments are left.
inline void give_back_finished(pool_lock& lock, std::size_t keep = 0) CUPOOL_LOCKED {
  cache_state& cache = lock.cache;
  for (stream_heap& item : cache.heaps.all()) {
    poll_fences(item);
    cache.heaps.note_unreported(item);
  }
  for (stream_heap* item : collect(lock)) {
    give_back(lock, *item, nullptr, [&](segment&) CUPOOL_LOCKED { return cache.store.bytes() > keep; });
  }
}

/// Makes segments transient, idle ones first, until the others fit `threshold`.
inline void apply_threshold(pool_lock& lock, std::size_t threshold) CUPOOL_LOCKED {
  cache_state& cache = lock.cache;
  cache.store.threshold = threshold;
  for (const bool only_idle : {true, false}) {
    for (auto& [base, item] : cache.store.all()) {
      if (!cache.store.over_threshold()) break;
      stream_heap& owner = owner_of(item);
      const heap_lock locked{owner};
      if (only_idle && !item.idle()) continue;
      cache.store.make_transient(item);
      owner.fence_limit = 0;
    }
  }
  collect(lock);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
