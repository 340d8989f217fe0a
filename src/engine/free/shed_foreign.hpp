// Returning memory to the source on a stream that freed it, but did not allocate it.
//
// Held in the cache, it would wait for that stream's work to end. The source can hand it to any stream that
// the program orders after the free.
#pragma once

#include <algorithm>
#include <optional>

#include "../../base/surroundings.hpp"
#include "../core/pool_lock.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

using hold_position = std::deque<stream_heap::hold>::iterator;

/// Where the newest `count` holds of `on` on the blocks of `parent` begin. Empty if there are fewer.
inline std::optional<hold_position> find_holds(stream_heap& on, const segment& parent,
                                               std::size_t count) noexcept CUPOOL_LOCKED {
  auto first = on.holds.end();
  while (count != 0 && first != on.holds.begin()) count -= (--first)->item->parent == &parent ? 1 : 0;
  return count == 0 ? std::optional{first} : std::nullopt;
}

inline void erase_holds(stream_heap& on, const segment& parent,
                        const hold_position& first) noexcept CUPOOL_LOCKED {
  const auto is_on_parent = [&](const stream_heap::hold& hold) { return hold.item->parent == &parent; };
  for (auto hold = first; hold != on.holds.end(); ++hold)
    on.books.held_bytes -= is_on_parent(*hold) ? hold->bytes : 0;
  on.holds.erase(std::remove_if(first, on.holds.end(), is_on_parent), on.holds.end());
}

inline bool has_live_blocks(const segment& item) noexcept CUPOOL_LOCKED {
  const heap_lock lock{owner_of(item)};
  return item.has_live_blocks();
}

/// Returns the segment of a block that is being freed on another stream than its heap's, if nothing else
/// keeps it. The free's own hold then goes with it, and the block must not be touched again.
///
/// The segment must also follow its heap's work. That has ended, or else it is the work that was queued when
/// the segment came from the source. A program that used the block on `on` has already ordered that stream
/// after it.
inline bool try_shed_foreign(pool_lock& lock, block& item, stream_heap& on, waiting for_birth) CUPOOL_LOCKED {
  segment& parent = *item.parent;
  stream_heap& owner = owner_of(parent);
  // compute-sanitizer may not see that the allocation came first.
  if (item.hold_count != 1 || parent.export_count != 0 || parent.from_runs() ||
      must_finish(lock.cache, parent) || !on.stream_takes_returns() || under_compute_sanitizer())
    return false;

  if (has_live_blocks(parent)) return false;
  poll_fences(owner);
  const heap_lock locked{owner};
  if (parent.has_live_blocks()) return false;  // A hit may have taken a gap meanwhile.
  const bool finished = owner.has_finished_with(parent);
  if (!finished && for_birth != waiting::allowed) return false;
  const bool unused_since_birth = owner.newest_stamp_in(parent) == parent.birth;
  CUevent birth = !finished && unused_since_birth ? owner.fences.event_of_birth(parent.birth) : nullptr;
  if (!finished && birth == nullptr) return false;
  std::size_t holds = 0;
  parent.for_each_block(
      [&](const block& b) { holds += b.state == block::status::withheld ? b.hold_count : 0; });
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
