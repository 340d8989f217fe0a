// Taking back what has become free, and returning segments to the source. Nothing here waits for user work,
// or releases the pool's mutex: segments reach the source at the lock's next flush.
#pragma once

#include "pool_lock.hpp"
#include "runs.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline void send_back(pool_lock& lock, stream_heap& owner, segment& idle,
                      stream_heap* via) noexcept CUPOOL_LOCKED CUPOOL_REQUIRES(owner.lock) {
  if (idle.from_runs()) return dissolve(lock.cache, owner, idle);
  owner.blocks().withhold(idle);
  lock.give_back(idle, via);
}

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
  const bool limited = lock.cache.store.capacity != SIZE_MAX;
  std::size_t returned = 0;
  const heap_lock locked{from};
  for (segment& idle : from.blocks().idle_segments()) {
    if (lock.may_wait == waiting::forbidden && !idle.from_runs() && !lock.cache.can.releases_in_order)
      continue;
    const bool finished = from.has_finished_with(idle.first());
    if (idle.export_count != 0 || ((&from != via || must_finish(lock.cache, idle)) && !finished) ||
        !choose(idle))
      continue;
    returned += idle.size;
    send_back(lock, from, idle, (limited || must_finish(lock.cache, idle)) && finished ? nullptr : via);
  }
  return returned;
}

/// Returns one segment on the stream of its own heap, if it is idle and can go. Says whether it did, and
/// so whether its record may be gone.
inline bool give_back_one(pool_lock& lock, segment& item, stream_heap& on) noexcept CUPOOL_LOCKED {
  const heap_lock locked{on};
  if (item.is_run() || must_finish(lock.cache, item) || !item.idle() || item.export_count != 0 ||
      !on.stream_takes_returns())
    return false;
  send_back(lock, on, item, &on);
  return true;
}

inline std::size_t give_back_transient(pool_lock& lock, stream_heap& from) CUPOOL_LOCKED {
  if (!lock.cache.store.has_transient() || !has_idle_segments(from)) return 0;
  poll_fences(from);
  return give_back(lock, from, nullptr, [](segment& idle) { return idle.transient; });
}

/// What a miss does first: drops the holds whose fences have completed and whose graphs are gone. Gives the
/// heaps that are worth a look for memory.
inline ledger::selection collect_some(pool_lock& lock) CUPOOL_LOCKED {
  cache_core& cache = lock.cache;
  cache.graphs.collect();
  cache.heaps.catch_up(polls_per_miss);
  const ledger::selection donors = cache.heaps.donors();
  for (account* entry : donors) give_back_transient(lock, static_cast<stream_heap&>(*entry));
  return donors;
}

/// The same for every heap.
inline void collect(pool_lock& lock) CUPOOL_LOCKED {
  cache_core& cache = lock.cache;
  cache.graphs.collect();
  cache.heaps.catch_up(SIZE_MAX);
  for (stream_heap& item : cache.heaps.all()) give_back_transient(lock, item);
}

/// Polls every heap, then returns every idle segment that has finished.
inline void give_back_finished(pool_lock& lock) CUPOOL_LOCKED {
  cache_core& cache = lock.cache;
  for (stream_heap& item : cache.heaps.all()) {
    poll_fences(item);
    cache.heaps.note_unreported(item);
  }
  collect(lock);
  for (stream_heap& item : cache.heaps.all()) give_back(lock, item, nullptr, [](segment&) { return true; });
}

/// Makes segments transient, idle ones first, until the others fit `threshold`.
inline void apply_threshold(pool_lock& lock, std::size_t threshold) CUPOOL_LOCKED {
  cache_core& cache = lock.cache;
  cache.store.threshold = threshold;
  for (const bool only_idle : {true, false}) {
    for (auto& [base, item] : cache.store.all()) {
      if (!cache.store.over_threshold()) break;
      stream_heap& owner = owner_of(item);
      const heap_lock locked{owner};
      if (item.from_runs() || (only_idle && !item.idle())) continue;
      cache.store.make_transient(item);
      owner.fence_limit = 0;
    }
  }
  collect(lock);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
