// A free in a pool whose pages exceed a threshold that was lowered.
//
// The driver's pool releases such memory at the next synchronise. Nothing would release pages before the
// pool's next call, so the free itself waits for them, for a bounded time.
#pragma once

#include <algorithm>
#include <vector>
#include "../core/wait.hpp"
#include "../supply/context_fence.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline bool has_live_blocks_in(cache_core& cache, extent span) noexcept CUPOOL_LOCKED {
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
inline bool frees_a_page(cache_core& cache, extent freed) noexcept CUPOOL_LOCKED {
  for (extent page = cache.can.remapper->page_at(freed.base); page.size != 0 && page.base < freed.end();
       page = cache.can.remapper->page_at(page.end())) {
    if (!has_live_blocks_in(cache, page)) return true;
  }
  return false;
}

/// For each heap whose fences keep free pages from going, its next epoch to complete.
inline std::vector<heap_epoch> fences_before_pages(cache_core& cache) CUPOOL_LOCKED {
  std::vector<heap_epoch> found;
  for (stream_heap& item : cache.heaps.all()) {
    const auto keeps_pages = [&](const stream_heap::hold& hold) CUPOOL_LOCKED {
      return hold.epoch <= item.fences.fenced() && hold.item->state == block::status::withheld &&
             hold.item->parent->from_runs();
    };
    if (std::any_of(item.holds.begin(), item.holds.end(), keeps_pages) ||
        (!item.is_loose &&
         free_bytes_between(item, item.finished_epoch(), item.fences.fenced(), nullptr) != 0))
      found.push_back({&item, item.fences.completed() + 1});
  }
  return found;
}

/// The waits of such frees. Work on which one has timed out is not waited for again.
class threshold_wait {
 public:
  /// Says whether any fence has completed, or failed, within the `pauses` that the free has left.
  bool wait(pool_lock& lock, int& pauses) CUPOOL_LOCKED {
    std::vector<heap_epoch> fences = fences_before_pages(lock.cache);
    const auto has_stalled = [&](const heap_epoch& fence) CUPOOL_LOCKED {
      return std::any_of(stalled_.begin(), stalled_.end(), [&](const heap_epoch& old) {
        return old.heap == fence.heap && old.epoch >= fence.epoch;
      });
    };
    if (std::all_of(fences.begin(), fences.end(), has_stalled)) return false;
    const auto has_ended = [](const heap_epoch& fence) CUPOOL_LOCKED {
      const timeline& line = fence.heap->fences;
      return poll_fences(*fence.heap) != CUDA_SUCCESS || line.fenced() < fence.epoch ||
             line.completed() >= fence.epoch;
    };
    while (--pauses > 0) {
      if (std::any_of(fences.begin(), fences.end(), has_ended)) return true;
      lock.unlocked([] { pause_for_gpu(); });
    }
    stalled_ = std::move(fences);
    return false;
  }

 private:
  std::vector<heap_epoch> stalled_ CUPOOL_POOL_GUARDED;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
