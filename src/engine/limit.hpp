// A limit that changes, and memory from elsewhere that counts against it.
#pragma once

#include "engine.hpp"
#include "inspect.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline limit_reading read_limit(cache_core& cache) CUPOOL_UNLOCKED {
  const pool_guard guard{cache};
  return {cache.store.capacity, cache.store.charged, cache.store.counted_bytes() - cache.store.charged};
}

/// Whether the limit has room for `bytes` beside what is live.
inline bool could_ever_fit(cache_core& cache, std::size_t bytes) CUPOOL_UNLOCKED {
  const auto [capacity, charged, in_cache] = read_limit(cache);
  if (capacity == SIZE_MAX) return true;
  const pool_statistics now = count_blocks(cache);
  return saturating_minus(now.live_bytes, now.host_bytes) + charged + bytes <= capacity;
}

/// The same beside all that the pool has. If a request fails even so, the machine is full.
inline bool has_room_for(cache_core& cache, std::size_t bytes) CUPOOL_UNLOCKED {
  const pool_guard guard{cache};
  return bytes <= cache.store.room();
}

/// The source can have more than the cache has taken from it, and that must fit the limit too.
inline void trim_source_to_limit(cache_core& cache, std::size_t margin) CUPOOL_UNLOCKED {
  const auto [capacity, charged, in_cache] = read_limit(cache);
  if (capacity > largest_request) return;
  const std::size_t most = saturating_minus(capacity, charged) + margin;
  const auto reserved = cache.source->usage();
  if (reserved && reserved->bytes > round_up(most, driver_chunk)) cache.source->trim_to(most);
}

/// Gives up what the pool has beyond its limit, as far as that needs no wait. Needs a `driver_scope`.
inline void shed_excess(engine& cache) CUPOOL_UNLOCKED {
  pool_lock lock{cache, waiting::forbidden};
  const segment_store& store = cache.store;
  if (!store.guards_limit_alone() && !cache.gauge.is_metered()) return;
  const auto excess = [&]() CUPOOL_LOCKED {
    return saturating_minus(store.counted_bytes(), segment_store::with_margin(store.limit()));
  };
  if (cache.gauge.is_metered() || excess() != 0) {
    give_back_finished(lock);
    lock.flush();
    if (cache.cuts_runs) sweep_all(cache);
    cache.supplies->release(lock, excess(), waiting::forbidden);
    cache.meter.stop_if_within_limit();
  }
  if (!store.guards_limit_alone() || !cache.can.releases_in_order) return;
  for (stream_heap& item : cache.heaps.all()) {
    if (!item.has_pending_return() && !item.fences.has_unreported()) continue;
    poll_fences(item);
    cache.heaps.note_unreported(item);
  }
  lock.unlocked([&, margin = margin_of(store.limit())] { trim_source_to_limit(cache, margin); });
}

/// The same at a miss, if the pool has the time.
inline void shed_excess_now_and_then(engine& cache, pool_lock& lock) CUPOOL_LOCKED {
  cache.meter.stop_if_within_limit();
  if ((!cache.store.guards_limit_alone() && !cache.gauge.is_metered()) ||
      cache.meter.credit.balance() < sweep_cost)
    return;
  cache.meter.credit.spend(sweep_cost);
  const auto began = read_clock();
  lock.unlocked([&] { shed_excess(cache); });
  cache.meter.credit.spend(read_clock() - began);
}

inline void set_limit(engine& cache, std::size_t bytes) CUPOOL_UNLOCKED {
  const driver_scope scope{cache.source->service};
  {
    const pool_guard guard{cache};
    cache.meter.start();
    cache.store.set_limit(bytes);
    cache.meter.stop_if_within_limit();
    if (cache.heaps.total_allowance() > unfenced_budget(cache)) {
      for (stream_heap& item : cache.heaps.all()) cache.heaps.revoke_allowance(item);
    }
  }
  shed_excess(cache);
}

inline void set_capacity(cache_core& cache, std::size_t bytes) CUPOOL_UNLOCKED {
  const pool_guard guard{cache};
  cache.store.limit_growth(bytes);
}

/// As many free pages make way, even without a limit, so that the process grows only if it has none.
inline bool charge(engine& cache, std::size_t bytes) CUPOOL_UNLOCKED {
  const driver_scope scope{cache.source->service};
  pool_lock lock{cache};
  const std::size_t excess =
      saturating_minus(cache.store.bytes() + cache.store.charged, cache.store.capacity);
  cache.supplies->release(lock, bytes + excess, waiting::forbidden);
  lock.unlocked([&] { cache.reclaimers.await(reclaimer::occasion::released_pages); });
  if (bytes > saturating_minus(cache.store.capacity, cache.store.counted_bytes()) ||
      !cache.meter.admits(bytes))
    return false;
  cache.store.charged += bytes;
  return true;
}

inline bool charge_in_place_of_cache(cache_core& cache, std::size_t bytes) noexcept CUPOOL_UNLOCKED {
  const pool_guard guard{cache};
  if (bytes > saturating_minus(cache.store.capacity, cache.store.charged)) return false;
  cache.store.charged += bytes;
  return true;
}

inline void discharge(cache_core& cache, std::size_t bytes) noexcept CUPOOL_UNLOCKED {
  const pool_guard guard{cache};
  CUPOOL_ASSERT(bytes <= cache.store.charged);
  cache.store.charged -= bytes;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
