// Giving memory back on request, and at the end of a pool's life.
#pragma once

#include "borrow.hpp"
#include "inspect.hpp"
#include "page_release.hpp"
#include "wait.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline void shrink(cache_state& cache) CUPOOL_UNLOCKED {
  pool_lock lock{cache};
  give_back_finished(lock);
  lock.flush();
  cache.store.reset_peak();
}

/// Lets the segments that other threads are returning reach the source.
inline void await_returns(cache_state& cache) CUPOOL_UNLOCKED {
  pool_lock lock{cache};
  for (int pauses = 0; cache.store.returning() != 0 && pauses < pauses_for_others; ++pauses)
    lock.unlocked([] { pause_for_gpu(); });
}

/// Says whether at most `keep` bytes are reserved afterwards.
inline bool trim_source(cache_state& cache, std::size_t keep) CUPOOL_UNLOCKED {
  if (cache.runs != nullptr) {
    pool_lock lock{cache};
    release_pages(
        lock,
        saturating_minus(cache.store.bytes() + cache.store.aside_bytes() + cache.store.shared_bytes(), keep));
    cache.policy.forget_peak();
    cache.store.reset_peak();
  }
  await_returns(cache);
  cache.source->trim_to(keep);
  const std::optional<memory_source::reservation> left = cache.source->usage();
  return left && left->bytes <= keep;
}

/// A segment keeps more than its size reserved, since the source releases only whole chunks. So once the
/// source's own free memory is not enough, every idle segment goes.
inline void trim(cache_state& cache, std::size_t keep) CUPOOL_UNLOCKED {
  const profiler_range range{"trim"};
  const driver_scope scope{cache.source->service};
  for (int pauses = 0;
       run_reclaimers(cache, reclaimer::occasion::exhaustion_or_trim) && pauses < pauses_for_others; ++pauses)
    pause_for_gpu();

  bool reached = keep != 0 && trim_source(cache, keep);
  for (int round = 0; !reached && round <= trim_rounds; ++round) {
    pending_work work = round != 0 ? find_pending_work(cache, wanted_memory::idle_segments) : pending_work{};
    if (work.unfenced) wait_for_device_between_captures(cache);
    while (!work.fenced.empty()) wait_for_progress(cache, work.fenced);
    shrink(cache);
    reached = trim_source(cache, keep);
  }
  cache.reclaim_ended_pools(waiting::allowed);
}

/// Returns fenced segments to the source behind their fences. Epochs then count as completed that are so only
/// for the source, so the pool must never allocate again.
inline void give_back_behind_fences(cache_state& cache) CUPOOL_UNLOCKED {
  pool_lock lock{cache};
  // Pages must really have finished. The pool has ended, so nobody else changes its heaps while the mutex is
  // released.
  for (stream_heap& item : cache.heaps.all()) {
    const bool can_follow = cache.runs == nullptr && !cache.has_had_groups && !item.is_loose;
    CUevent newest = can_follow ? item.fences.newest_event() : nullptr;
    if (newest != nullptr && lock.unlocked([&] { return cache.source->delay_releases_until(newest); })) {
      complete_through(item, item.fences.fenced());
    }
  }
  give_back_finished(lock);
}

enum class leftovers { none, never_freed, may_still_go_back };

/// For a pool that nobody can free to any more.
inline leftovers find_leftovers(cache_state& cache) CUPOOL_UNLOCKED {
  const pool_guard guard{cache};
  for (stream_heap& item : cache.heaps.all()) {
    if (!item.holds.empty() || has_idle_segments(item) || item.has_pending_return())
      return leftovers::may_still_go_back;
    // The orphans have been given all free memory that had finished, and keep what is no whole page.
    if (item.runs() == 0) continue;
    const heap_lock lock{item};
    if (&item == &cache.heaps.orphans() ? !free_pages_of(cache, item, 1).empty()
                                        : has_free_run_block(item, 1))
      return leftovers::may_still_go_back;
  }
  if (!cache.graphs.empty() || !cache.aliases.empty()) return leftovers::may_still_go_back;
  return cache.store.bytes() != 0 ? leftovers::never_freed : leftovers::none;
}

inline bool wind_down(cache_state& cache, waiting for_users) CUPOOL_UNLOCKED {
  memory_source& source = *cache.source;
  shrink(cache);
  source.begin_to_end();
  give_back_behind_fences(cache);
  if (for_users == waiting::allowed && find_pending_work(cache, wanted_memory::idle_segments).any()) {
    wait_for_device(cache);
    shrink(cache);
  }
  if (cache.plain == nullptr || for_users == waiting::allowed) {
    pool_lock lock{cache};
    release_pages(lock, SIZE_MAX);
  } else if (count_blocks(cache).cached_bytes != 0) {
    return false;
  }
  if (!source.has_ended(for_users)) return false;
  const leftovers left = find_leftovers(cache);
  if (left == leftovers::none) source.end_unused();
  return left != leftovers::may_still_go_back;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
