// A free in a pool whose pages exceed a threshold that was lowered.
//
// The driver's pool releases such memory at the next synchronise. Nothing would release pages before the
// pool's next call, so the free itself waits for them, for a bounded time.
#pragma once

#include "page_wait.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline bool has_live_blocks_in(cache_state& cache, extent span) noexcept CUPOOL_LOCKED {
  for (std::uintptr_t at = span.base; at < span.end();) {
    const segment* const parent = cache.store.containing(at);
    if (parent == nullptr) return true;  // It is on its way somewhere.
    const heap_lock lock{owner_of(*parent)};
    const auto is_live_there = [&](const block& item) {
      return item.state == block::status::live && item.address < span.end() && item.span().end() > span.base;
    };
    if (parent->find_block(is_live_there) != nullptr) return true;
    at = parent->span().end();
  }
  return false;
}

/// Whether any page under a block that was just freed has no live block.
inline bool frees_a_page(cache_state& cache, extent freed) noexcept CUPOOL_LOCKED {
  for (extent page = cache.pages->page_at(freed.base); page.size != 0 && page.base < freed.end();
       page = cache.pages->page_at(page.end())) {
    if (!has_live_blocks_in(cache, page)) return true;
  }
  return false;
}

/// `for_work` is forbidden for a free that has no eager stream. Work on which a wait has timed out is not
/// waited for again.
inline void release_after_free(pool_lock& lock, extent freed, waiting for_work) noexcept CUPOOL_LOCKED try {
  cache_state& cache = lock.cache;
  lock.flush();
  if (!frees_a_page(cache, freed)) return;
  shrink_to_threshold(lock);
  for (int pauses = 0; cache.shrinks_pages && for_work == waiting::allowed; shrink_to_threshold(lock)) {
    std::vector<heap_epoch> fences = find_pending_pages(cache, nullptr).fences;
    const auto has_stalled = [](const heap_epoch& f)
                                 CUPOOL_LOCKED { return f.epoch <= f.heap->stalled_until; };
    fences.erase(std::remove_if(fences.begin(), fences.end(), has_stalled), fences.end());
    if (fences.empty() || !frees_a_page(cache, freed)) return;
    while (++pauses < pauses_for_pages && !any_completed(fences)) lock.unlocked([] { pause_for_gpu(); });
    if (pauses < pauses_for_pages) continue;
    for (const heap_epoch& fence : fences) fence.heap->stalled_until = fence.epoch;
    return;
  }
} catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): a later call releases them.
}

}  // namespace detail
CUPOOL_END_NAMESPACE
