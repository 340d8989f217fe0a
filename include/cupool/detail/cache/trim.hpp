// Giving memory back on request, and at the end of a pool's life. Call these with no lock held.
#pragma once

#include <cupool/detail/cache/wait.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Returns the bytes that are left in segments.
inline std::size_t shrink(cache_state& cache, std::size_t keep) {
  pool_lock lock{cache};
  give_back_finished(lock, keep);
  lock.flush();
  cache.store.reset_peak();
  return cache.store.bytes();
}

inline void trim_native(cache_state& cache, std::size_t keep) {
  driver().stream_synchronize.checked(cache.home.service_stream());
  driver().pool_trim.checked(cache.native, keep);
}

/// Lets the segments that other threads are returning reach the driver.
inline void await_returns(cache_state& cache) {
  pool_lock lock{cache};
  for (int pauses = 0; cache.store.is_returning() && pauses < patience_with_importers; ++pauses)
    lock.unlocked(driver().pause);
}

inline void trim(cache_state& cache, std::size_t keep) {
  const profiler_range range{"trim"};
  const driver_scope scope{cache.home};
  for (int pauses = 0; run_reclaimers(cache, true) && pauses < patience_with_importers; ++pauses)
    driver().pause();

  // Ending a hold can leave a segment idle with a stamp that is still pending, hence a second round.
  for (int round = 0; round < 2 && (shrink(cache, keep) > keep || keep == 0); ++round) {
    pending_work work = find_pending_work(cache, wanted_memory::idle_segments);
    if (work.unfenced) wait_for_everything(cache);
    while (!work.fenced.empty()) wait_for_progress(cache, work.fenced);
  }
  shrink(cache, keep);
  await_returns(cache);
  trim_native(cache, keep);
  cache.reclaim_elsewhere(true);
}

/// Queues the frees of fenced segments behind their fences, and sets `queued` if there are any. Epochs then
/// count as completed that are so only for the service stream, so the pool must never allocate again.
inline void give_back_behind_fences(cache_state& cache, bool& queued) {
  pool_lock lock{cache};
  // The pool has ended, so nobody else changes its heaps while the mutex is released.
  for (stream_heap& item : cache.heaps.all()) {
    if (item.fences.pending() &&
        lock.unlocked([&] { return item.fences.precede(cache.home.service_stream()); })) {
      cache.heaps.complete_through(item, item.fences.fenced());
      queued = true;
    }
  }
  give_back_finished(lock);
}

/// Whether a pool that nobody can free to any more has segments that may still go back to the driver.
inline bool has_leftovers(cache_state& cache) {
  const std::lock_guard guard{cache.mutex};
  for (stream_heap& item : cache.heaps.all()) {
    if (!item.holds.empty() || has_idle_segments(item) || item.last_driver_free > item.fences.completed())
      return true;
  }
  return !cache.graphs.empty();
}

}  // namespace detail
CUPOOL_END_NAMESPACE
