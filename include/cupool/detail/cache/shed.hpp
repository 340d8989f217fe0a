// Keeping a pool within its budget: what a free returns to the source at once, on the freeing stream.
//
// That is the only moment at which the source can be given memory that is still in use. It then lets every stream
// reuse the memory that the program orders after the free, which the cache cannot see.
#pragma once

#include <cupool/detail/cache/budget.hpp>
#include <cupool/detail/cache/collect.hpp>
#include <optional>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Takes from a few other heaps what they have not used since their last fence.
inline void squeeze_others(pool_lock& lock, const stream_heap& short_one) CUPOOL_LOCKED {
  heap_set& heaps = lock.cache.heaps;
  for (account* entry : heaps.books().select()) {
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
  std::size_t newest_idle;  ///< The size of the segment that became idle last.
};

inline stock take_stock(const cache_state& cache, stream_heap& item) noexcept CUPOOL_LOCKED {
  const heap_lock lock{item};
  item.touch_limit = budget(cache);
  const heap& blocks = item.blocks();
  if (std::exchange(item.run_began_at, blocks.allocations()) != blocks.allocations()) {
    item.returned_in_run = 0;
    item.draining = false;
  }
  return {blocks.kept_bytes(), blocks.idle_bytes(), blocks.idle_segments().empty() ? 0 : blocks.idle_segments().back().size};
}

/// After a free on the stream of the block's own heap, which is about to be fenced: sets that heap's allowance,
/// and returns the idle segments that it may not keep.
inline void shed_own(pool_lock& lock, stream_heap& on) CUPOOL_LOCKED {
  cache_state& cache = lock.cache;
  const stock now = take_stock(cache, on);
  ration most = ration_of(cache, on);
  if (now.kept > most.unfenced && now.newest_idle <= budget(cache) && cache.shortages++ % shortages_between_squeezes == 0) {
    squeeze_others(lock, on);
    most = ration_of(cache, on);
  }
  const std::size_t too_large = now.newest_idle > most.idle ? now.newest_idle : 0;
  std::size_t limit = most.idle;
  if (earns_allowance(cache, on)) {
    cache.heaps.set_allowance(on, std::min(most.unfenced, std::max(on.allowance, allowance_for(now.kept - too_large))));
    if (most.unfenced > most.idle / 2) limit = most.unfenced;
  }

  const std::size_t target = limit - limit / headroom_divisor;
  std::size_t excess = now.kept - too_large > limit ? saturating_minus(now.idle - too_large, target) : 0;
  on.returned_in_run += too_large + excess;
  // What stayed behind would cut the source's free memory into pieces, which it cannot join while work is pending.
  on.draining = on.returned_in_run > budget(cache);
  if (too_large + excess == 0 && !on.draining && !cache.store.has_transient()) return;
  give_back(lock, on, &on, [&](const segment& idle) CUPOOL_LOCKED {
    if (on.draining || idle.transient || idle.size > most.idle) return true;
    return std::exchange(excess, saturating_minus(excess, idle.size)) != 0;
  });
}

using hold_position = std::deque<stream_heap::hold>::iterator;

/// Where the newest `count` holds of `on` on the blocks of `parent` begin. Empty if there are fewer.
inline std::optional<hold_position> find_holds(stream_heap& on, const segment& parent, std::size_t count) noexcept CUPOOL_LOCKED {
  auto first = on.holds.end();
  while (count != 0 && first != on.holds.begin()) count -= (--first)->item->parent == &parent ? 1 : 0;
  return count == 0 ? std::optional{first} : std::nullopt;
}

inline void erase_holds(stream_heap& on, const segment& parent, const hold_position& first) noexcept CUPOOL_LOCKED {
  const auto is_on_parent = [&](const stream_heap::hold& hold) { return hold.item->parent == &parent; };
  for (auto hold = first; hold != on.holds.end(); ++hold) on.books.held_bytes -= is_on_parent(*hold) ? hold->bytes : 0;
  on.holds.erase(std::remove_if(first, on.holds.end(), is_on_parent), on.holds.end());
}

/// Returns the segment of a block that is being freed on another stream than its heap's, if nothing else keeps
/// it. The free's own hold then goes with it, and the block must not be touched again.
///
/// The segment must also follow its heap's work. That has ended, or else it is the work that was queued when the
/// segment came from the source. A program that used the block on `on` has already ordered that stream after it.
inline bool try_shed_foreign(pool_lock& lock, block& item, stream_heap& on) CUPOOL_LOCKED {
  segment& parent = *item.parent;
  stream_heap& owner = owner_of(parent);
  // compute-sanitizer may not see that the allocation came first.
  if (item.hold_count != 1 || parent.export_count != 0 || !on.stream_takes_returns() || under_compute_sanitizer())
    return false;

  const heap_lock locked{owner};
  if (parent.has_live_blocks()) return false;
  const bool finished = owner.has_finished_with(parent);
  const bool unused_since_birth = owner.newest_stamp_in(parent) == parent.birth;
  CUevent birth = !finished && unused_since_birth ? owner.fences.event_of_birth(parent.birth) : nullptr;
  if (!finished && birth == nullptr) return false;
  std::size_t holds = 0;
  parent.for_each_block([&](const block& b) { holds += b.state == block::status::withheld ? b.hold_count : 0; });
  const std::optional<hold_position> first = find_holds(on, parent, holds - 1);
  if (!first) return false;

  if (birth != nullptr) lock.return_behind(owner.fences.events(), birth);
  erase_holds(on, parent, *first);
  owner.blocks().withhold_all(parent);
  lock.give_back(parent, &on);
  return true;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
