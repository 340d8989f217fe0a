// Growing a pool on plain allocations.
#pragma once

#include "page_mapping.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// The size of a new allocation for a request of `needed` bytes, with which `live` bytes are in use.
inline std::size_t next_allocation_size(cache_state& cache, std::size_t needed,
                                        std::size_t live) noexcept CUPOOL_LOCKED {
  const segment_store& store = cache.store;
  std::size_t padded = std::min(store.bytes() / allocations_in_pool, largest_padded_allocation);
  padded -= padded % needed;  // More requests of this size could not use the rest.
  if (needed > cache.plain->largest())
    padded = std::max(padded,
                      std::min(record_size_factor * needed, saturating_minus(store.bytes() + needed, live)));
  return round_up(std::max(needed, std::min(padded, store.room() / segments_in_room)), zone);
}

/// Adds an allocation of `wanted` bytes, or else of `needed`, to the heap that `home` names. False if there
/// is no room.
template <class Home>
bool add_allocation(pool_lock& lock, std::size_t needed, std::size_t wanted, Home home) CUPOOL_LOCKED {
  cache_state& cache = lock.cache;
  const profiler_range range{"grow"};
  segment_store::map::node_type record = cache.store.blank();
  for (std::size_t bytes = wanted;; bytes = needed) {
    std::uintptr_t base = 0;
    if (bytes <= cache.store.room()) {
      const segment_store::transit counted{cache.store, bytes};
      base = lock.unlocked([&] { return cache.source->acquire(bytes, nullptr); });
    }
    record.mapped().allocation = base;
    if (base != 0) return add_new_run(lock, std::move(record), {base, bytes}, home), true;
    if (bytes == needed) return false;
  }
}

/// Frees the unused allocations, to make room for one of `needed` bytes. That waits for the whole device, so
/// it is left undone if one of them would do, or if the limit would have no room even then.
inline void release_allocations_for(pool_lock& lock, std::size_t needed) CUPOOL_LOCKED {
  cache_state& cache = lock.cache;
  gather_free_pages(lock);
  stream_heap& orphans = cache.heaps.orphans();
  const heap_lock locked{orphans};
  const std::vector<free_stretch> unused = free_pages_of(cache, orphans, SIZE_MAX);
  std::size_t room = cache.store.room();
  for (const free_stretch& allocation : unused) room += allocation.span.size;
  if (room >= needed && !has_free_run_block(orphans, needed)) give_back_pages(lock, orphans, unused);
}

/// Allocates a new pool's initial size, for any stream to take. False if there is no room.
inline bool reserve_plain(pool_lock& lock, std::size_t bytes) CUPOOL_LOCKED {
  cache_state& cache = lock.cache;
  if (bytes > largest_request) return false;
  const std::size_t needed =
      std::min(round_up(bytes, block_spacing), cache.store.room() / block_spacing * block_spacing);
  return needed == 0 || add_allocation(lock, needed, round_up(needed, zone),
                                       [&]() -> stream_heap& { return cache.heaps.orphans(); });
}

}  // namespace detail
CUPOOL_END_NAMESPACE
