// Keeping a pool within its budget: what a free returns to the source at once, on the freeing stream.
//
// That is the only moment at which the source can be given memory that is still in use. It then lets every
// stream reuse the memory that the program orders after the free, which the cache cannot see.
#pragma once

#include "../core/budget.hpp"
#include "../core/collect.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Takes from a few other heaps what they have not used since their last fence.
inline void squeeze_others(pool_lock& lock, const stream_heap& short_one) CUPOOL_LOCKED {
  heap_set& heaps = lock.cache.heaps;
  for (account* entry : heaps.donors()) {
    auto& other = static_cast<stream_heap&>(*entry);
    if (&other == &short_one || (other.allowance != 0 && other.claim <= short_one.claim)) continue;
    if (has_idle_segments(other)) poll_fences(other);
    give_back(lock, other, nullptr, [](segment&) { return true; });
    const heap_lock locked{other};
    const std::size_t needed = allowance_for(other.blocks().kept_bytes());
    if (other.allowance <= needed) continue;
    heaps.set_allowance(other, needed + (other.allowance - needed) / 2);
    other.fence_limit = std::min(other.fence_limit, other.allowance);
  }
}

/// A heap's memory after a free.
struct stock {
  std::size_t kept;
  std::size_t idle;
};

inline stock take_stock(stream_heap& item) noexcept CUPOOL_LOCKED {
  const heap_lock lock{item};
  const heap& blocks = item.blocks();
  if (std::exchange(item.streak_began_at, blocks.allocations()) != blocks.allocations())
    item.returned_in_streak = 0;
  return {blocks.kept_bytes(), blocks.idle_bytes()};
}

/// Lets the heap's next frees be hits as far as its allowance goes, and says whether they need a fence first.
inline bool renew_limits(stream_heap& item, std::size_t touch_limit, bool draining) noexcept CUPOOL_LOCKED {
  const heap_lock lock{item};
  const heap& blocks = item.blocks();
  item.touch_limit = draining ? 0 : touch_limit;
  if (item.fence_limit == 0) return true;
  item.fence_limit = item.allowance;
  return blocks.touched_bytes() >= touch_limit ||
         blocks.kept_bytes() >= item.allowance - item.allowance / headroom_divisor / 2;
}

/// Returns at least `excess` bytes of the heap's idle segments, if it can. Any segment saves one miss at
/// most, so those go first that are large and have been idle for long.
inline std::size_t evict(pool_lock& lock, stream_heap& on, std::size_t excess) CUPOOL_LOCKED {
  std::size_t count = 0, bar = 0, returned = 0;
  {
    const heap_lock locked{on};
    std::size_t age = count = on.blocks().idle_segments().size();
    for (const segment& idle : on.blocks().idle_segments()) bar = std::max(bar, idle.size * age--);
  }
  for (bar -= bar / 2; returned < excess && bar != 0; bar /= 2) {
    std::size_t age = count;
    give_back(lock, on, &on, [&](const segment& idle) {
      const bool goes = idle.size * age-- >= bar && returned < excess;
      returned += goes ? idle.size : 0;
      count -= goes ? 1 : 0;
      return goes;
    });
  }
  return returned;
}

class shedder {
 public:
  /// After a free on the stream of the block's own heap: sets that heap's allowance, returns the idle
  /// segments that it may not keep, and fences the rest if the allowance does not cover it. `freed` is the
  /// block's segment.
  void shed(pool_lock& lock, stream_heap& on, segment& freed) CUPOOL_LOCKED {
    cache_core& cache = lock.cache;
    stock now = take_stock(on);
    const std::size_t size = freed.size;
    const bool unwanted = !freed.is_run() && (freed.transient || freed.one_off || size > budget(cache));
    ration most = ration_of(cache, on);
    if (now.kept > most.unfenced && !unwanted && shortages_++ % shortages_between_squeezes == 0) {
      squeeze_others(lock, on);
      most = ration_of(cache, on);
    }
    if ((unwanted || size > most.idle) && give_back_one(lock, freed, on)) {
      on.returned_in_streak += size;
      now = take_stock(on);
    }

    std::size_t limit = most.idle;
    if (cache.settings.caching && earns_allowance(cache, on)) {
      cache.heaps.set_allowance(on, std::min(most.unfenced, std::max(on.allowance, allowance_for(now.kept))));
      if (most.unfenced > most.idle / 2) limit = most.unfenced;
    }
    const std::size_t target = limit - limit / headroom_divisor;
    if (now.kept > limit && now.idle > target) on.returned_in_streak += evict(lock, on, now.idle - target);
    // What stayed behind would cut the source's free memory into pieces, which it cannot join while work is
    // pending.
    const bool draining = on.returned_in_streak > most.idle;
    if (draining) give_back(lock, on, &on, [](const segment&) { return true; });
    // While it drains, no free is a hit.
    if (renew_limits(on, unfenced_budget(cache), draining)) lock.fence(on);
  }

 private:
  std::uint64_t shortages_ CUPOOL_POOL_GUARDED = 0;  ///< Frees that found their heap's ration too small.
};

}  // namespace detail
CUPOOL_END_NAMESPACE
