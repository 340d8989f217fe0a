// Supply from a source that takes memory back in a stream's order, as the driver's pool does. Each segment is
// one allocation there, and goes back whole.
//
// A miss first looks in a few other heaps, for a finished idle segment or for a gap whose stream seems to be
// gone. Otherwise it grows. If that would make a new peak, its heap first returns its idle medium and large
// segments, which the driver can remap into the new one.
#pragma once

#include <algorithm>

#include "context_fence.hpp"
#include "recurrence.hpp"
#include "search.hpp"
#include "sizing.hpp"
#include "supplier.hpp"
#include "uncached.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Serves the request from a new segment of up to `size`. If none that large could stay, the block goes
/// uncached.
inline void* acquire_segment(attempt& current, std::size_t size, reuse outlook) CUPOOL_LOCKED {
  current.flush();  // What is going back makes room.
  const segment_store& store = current.cache.store;
  const std::size_t needed = current.wanted.padded(),
                    lasting = current.in_capture() ? SIZE_MAX : store.room_below_threshold();
  if (current.kind() == segment_kind::run ||
      needed > std::min(largest_segment(current.cache.settings), lasting))
    return allocate_uncached(current);
  return current.add_segment(
      current.kind(), std::max(needed, std::min({size, store.room(), lasting}) / granule * granule), outlook);
}

/// Returns every idle segment that can go, for the request's stream to have their memory.
inline void give_back_everything(attempt& current) CUPOOL_LOCKED {
  give_back_finished(current.lock);
  give_back(current.lock, current.own_heap(), current.eager_heap(), [](segment&) { return true; });
}

class chunk_supplier final : public supplier {
 public:
  bool reserve(pool_lock& lock, std::size_t bytes) override CUPOOL_LOCKED {
    memory_source& source = *lock.cache.source;
    lock.cache.store.source_calls += 2;
    return lock.unlocked([&] {
      const std::uintptr_t base = source.acquire(bytes, nullptr);
      if (base != 0 && !source.release({base, bytes}, nullptr)) source.release({base, bytes}, nullptr);
      source.await_releases();
      return base != 0;
    });
  }

  void* supply(attempt& current, const ledger::selection& donors) override CUPOOL_LOCKED {
    const std::size_t size = next_segment_size(current), needed = current.wanted.padded();
    if (void* found = heap_search{current}.adopt(donors, size)) return found;
    make_way(current, donors, size);
    if (void* found = acquire_segment(current, size, outlook_of(current))) return found;
    // On a nearly full machine, going straight to the exact size would make every allocation a miss.
    for (std::size_t asked = size; asked != needed;) {
      asked = std::max(needed, round_up(asked / 4, granule));
      if (void* found = acquire_segment(current, asked, reuse::likely)) return found;
    }
    return nullptr;
  }

  void* supply_at_exhaustion(attempt& current) override CUPOOL_LOCKED {
    if (void* found = heap_search{current}.scavenge()) return found;
    give_back_everything(current);
    current.await_releases();
    return acquire_segment(current, 0, outlook_of(current));
  }

 private:
  reuse outlook_of(const attempt& current) noexcept CUPOOL_LOCKED {
    const bool is_exact = current.kind() == segment_kind::large && current.eager_heap() != nullptr;
    return is_exact && !missed_sizes_.recurs(current.wanted.padded()) ? reuse::unlikely : reuse::likely;
  }

  /// Returns idle segments that are of no use to the request, so that the source can serve it from them.
  static void make_way(attempt& current, const ledger::selection& donors, std::size_t size) CUPOOL_LOCKED {
    cache_core& cache = current.cache;
    const std::size_t most = budget(cache);
    const bool over_budget = cache.heaps.books().claims() > most;
    std::size_t finished = 0;
    for (account* entry : donors) {
      auto& donor = static_cast<stream_heap&>(*entry);
      if (!over_budget || !has_idle_segments(donor)) continue;
      poll_fences(donor);
      finished += give_back(current.lock, donor, nullptr,
                            [&](segment& idle) CUPOOL_LOCKED { return can_spare(donor, idle); });
    }
    // Below the pool's peak, keeping its own costs little memory and saves the next miss.
    const segment_store& store = cache.store;
    if (current.kind() != segment_kind::small &&
        (size > most || store.bytes() + size > store.peak_bytes() || size > store.room_below_threshold())) {
      give_back(current.lock, current.own_heap(), current.eager_heap(),
                [&](segment& idle) { return size > most || idle.kind != segment_kind::small; });
    }
    if (finished > overdraft(cache)) current.await_releases();
  }

  recent_sizes missed_sizes_ CUPOOL_POOL_GUARDED;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
