// Those who use a live block besides its owner: another stream, or another process.
#pragma once

#include <algorithm>
#include <cupool/detail/base/text.hpp>
#include <stdexcept>

#include "follow.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Adds a hold to the live block that contains the range.
inline block& hold_live_block(cache_core& cache, const void* pointer, std::size_t bytes) CUPOOL_LOCKED {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  if (segment* const parent = cache.store.containing(address)) {
    stream_heap& owner = owner_of(*parent);
    const heap_lock lock{owner};
    block* const item = owner.blocks().find_live_around(*parent, address);
    if (item != nullptr && bytes <= item->address + item->live_size() - address) {
      add_hold(*item);
      return *item;
    }
  }
  refuse_outside_block(pointer, bytes);
}

/// A hold on the live block around a pointer, for a scope inside one that has the pool's mutex.
class scoped_hold {
 public:
  block& item;

  scoped_hold(cache_core& cache, const void* pointer) CUPOOL_LOCKED
      : item{hold_live_block(cache, pointer, 1)} {}
  scoped_hold(const scoped_hold&) = delete;
  scoped_hold& operator=(const scoped_hold&) = delete;
  ~scoped_hold() { drop_hold(item); }
};

inline void record_use(cache_core& cache, const void* pointer, CUstream stream) CUPOOL_UNLOCKED {
  pool_lock lock{cache};
  const scoped_hold held{cache, pointer};
  stream_follower{lock, held.item}.follow(stream);
}

/// See `block_cache::has_other_users`.
inline bool has_other_users(cache_core& cache, const void* pointer,
                            unsigned long long stream_id) CUPOOL_UNLOCKED {
  const relaxed_capture relaxed;
  const pool_guard guard{cache};
  cache.graphs.collect();
  cache.heaps.catch_up(SIZE_MAX);
  const scoped_hold held{cache, pointer};
  stream_heap& owner = owner_of(held.item);
  poll_fences(owner);
  const heap_lock lock{owner};
  // A use on its heap's own stream leaves only a stamp.
  return held.item.hold_count != 1 || (owner.stream_id != stream_id && !owner.has_finished_with(held.item));
}

}  // namespace detail
CUPOOL_END_NAMESPACE
