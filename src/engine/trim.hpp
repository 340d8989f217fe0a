// Giving memory back on request, and at the end of a pool's life.
#pragma once

#include "core/wait.hpp"
#include "engine.hpp"
#include "inspect.hpp"
#include "limit.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Brings the cache up to date for a reader, who still gets an answer if the driver is failing.
inline void try_collect(engine& cache) CUPOOL_UNLOCKED try {
  const driver_scope scope{cache.source->service};
  shed_excess(cache);
  pool_lock lock{cache};
  collect(lock);
  cache.supplies->fit_threshold(lock);
} catch (const cuda_error&) {  // NOLINT(bugprone-empty-catch)
}

inline void shrink(cache_core& cache, waiting for_releases = waiting::allowed) CUPOOL_UNLOCKED {
  pool_lock lock{cache, for_releases};
  give_back_finished(lock);
  lock.flush();
  cache.store.reset_peak();
}

/// Lets the segments that other threads are returning reach the source.
inline void await_returns(cache_core& cache) CUPOOL_UNLOCKED {
  pool_lock lock{cache};
  for (int pauses = 0; cache.store.returning() != 0 && pauses < pauses_for_others; ++pauses)
    lock.unlocked([] { pause_for_gpu(); });
}

/// Says whether at most `keep` bytes are reserved afterwards.
inline bool trim_source(engine& cache, std::size_t keep,
                        waiting for_releases = waiting::allowed) CUPOOL_UNLOCKED {
  if (cache.cuts_runs) {
    pool_lock lock{cache};
    cache.supplies->release(lock, saturating_minus(cache.store.bytes() + cache.store.shared_bytes(), keep),
                            for_releases);
    cache.supplies->forget_peak();
    cache.store.reset_peak();
  }
  if (for_releases == waiting::allowed) {
    await_returns(cache);
    cache.source->trim_to(keep);
    cache.reclaimers.await(reclaimer::occasion::released_pages);
  } else {
    cache.source->try_trim_to(keep);
  }
  const std::optional<memory_source::reservation> left = cache.source->usage();
  return left && left->bytes <= keep;
}

/// Releases what has finished, and breaks no capture. Its only waits are `for_releases`: those of plain
/// allocations, of other threads and of other processes.
inline void trim_finished(engine& cache, std::size_t keep, waiting for_releases) CUPOOL_UNLOCKED {
  const profiler_range range{"trim"};
  const driver_scope scope{cache.source->service};
  cache.reclaimers.run(reclaimer::occasion::miss);
  if (trim_source(cache, keep, for_releases)) return;
  shrink(cache, for_releases);
  if (trim_source(cache, keep, for_releases)) return;
  const pool_guard guard{cache};
  for (stream_heap& item : cache.heaps.all()) request_fence(item);  // So that the next trim gets more.
}

/// A segment keeps more than its size reserved, since the source releases only whole chunks. So once the
/// source's own free memory is not enough, every idle segment goes.
inline void trim(engine& cache, std::size_t keep) CUPOOL_UNLOCKED {
  const profiler_range range{"trim"};
  const driver_scope scope{cache.source->service};
  cache.reclaimers.await(reclaimer::occasion::exhaustion_or_trim);

  bool reached = keep != 0 && trim_source(cache, keep);
  // After one round with no wait come two with one: dropping a hold can leave a segment idle whose stamp is
  // pending.
  for (int round = 0; !reached && round <= 2; ++round) {
    pending_work work = round != 0 ? find_pending_work(cache, wanted_memory::idle_segments) : pending_work{};
    if (work.unfenced) wait_for_device_between_captures(cache);
    while (!work.fenced.empty()) wait_for_progress(cache, work.fenced);
    shrink(cache);
    reached = trim_source(cache, keep);
  }
  cache.others.sweep_ended(waiting::allowed);
}

/// Returns fenced segments to the source behind their fences. Epochs then count as completed that are so only
/// for the source, so the pool must never allocate again.
inline void give_back_behind_fences(cache_core& cache, waiting for_releases) CUPOOL_UNLOCKED {
  pool_lock lock{cache, for_releases};
  // The pool has ended, so nobody else changes its heaps while the mutex is released.
  for (stream_heap& item : cache.heaps.all()) {
    CUevent newest = item.is_loose ? nullptr : item.fences.newest_event();
    if (newest != nullptr && lock.unlocked([&] { return cache.source->delay_releases_until(newest); })) {
      complete_through(item, item.fences.fenced());
    }
  }
  give_back_finished(lock);
}

enum class leftovers { none, never_freed, may_still_go_back };

/// For a pool that nobody can free to any more.
inline leftovers find_leftovers(engine& cache) CUPOOL_UNLOCKED {
  const pool_guard guard{cache};
  for (stream_heap& item : cache.heaps.all()) {
    if (!item.holds.empty() || has_idle_segments(item) || item.has_pending_return())
      return leftovers::may_still_go_back;
    const heap_lock lock{item};
    if (item.role != heap_role::commons && has_free_run_block(item, 1)) return leftovers::may_still_go_back;
  }
  if (!cache.graphs.empty() || cache.supplies->keeps_memory()) return leftovers::may_still_go_back;
  return cache.store.all().empty() ? leftovers::none : leftovers::never_freed;
}

inline bool wind_down(engine& cache, waiting for_users) CUPOOL_UNLOCKED {
  memory_source& source = *cache.source;
  shrink(cache, for_users);
  source.begin_to_end();
  give_back_behind_fences(cache, for_users);
  if (for_users == waiting::allowed && find_pending_work(cache, wanted_memory::idle_segments).any()) {
    wait_for_device(cache);
    shrink(cache);
  }
  {
    pool_lock lock{cache};
    cache.supplies->release(lock, SIZE_MAX, for_users);
  }
  if (!source.has_ended(for_users)) return false;
  const leftovers left = find_leftovers(cache);
  if (left == leftovers::none) source.end_unused();
  return left != leftovers::may_still_go_back;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
