// The uncached path, on which a block is one allocation from the source, and goes back at its free.
//
// Pools with the cache off and wrapped pools take it, and so does any block that a cache may not keep. Such a
// block is all of a `whole` segment. Its stream's heap lists it, so that stamps, holds and snapshots work as
// for any other.
#pragma once

#include "attempt.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Whether the pool's requests skip the search of its heaps. A capture reuses its memory whatever the
/// settings, or a long one would need the sum of its allocations.
inline bool bypasses_cache(const attempt& current) noexcept CUPOOL_LOCKED {
  return !current.cache.settings.caching && !current.in_capture();
}

/// Null if there is no room.
inline void* allocate_uncached(attempt& current) CUPOOL_LOCKED {
  // The exact size lets compute-sanitizer see an overrun of a single byte.
  return current.add_segment(segment_kind::whole,
                             padded_size(current.wanted.bytes, current.wanted.alignment));
}

/// Returns a block that is freed on its own heap's stream to the source, if it is uncached and waits for
/// nothing else. The free's own hold then goes with it, and the block must not be touched again.
inline bool try_deallocate_uncached(pool_lock& lock, block& item, stream_heap& on) noexcept CUPOOL_LOCKED {
  segment& parent = *item.parent;
  if (parent.kind != segment_kind::whole || item.hold_count != 1 || parent.export_count != 0) return false;
  if (must_finish(lock.cache, parent) || !on.stream_takes_returns()) return false;
  item.hold_count = 0;
  lock.give_back(parent, &on);
  return true;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
