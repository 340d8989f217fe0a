// A limit that changes, and memory from elsewhere that counts against it.
#pragma once

#include "engine.hpp"
#include "inspect.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

struct limit_reading {
  std::size_t capacity;
  std::size_t charged;
};

inline limit_reading read_limit(cache_core& cache) CUPOOL_UNLOCKED {
  const pool_guard guard{cache};
  return {cache.store.capacity, cache.store.charged};
}

/// Whether the limit has room for `bytes` beside what is live.
inline bool could_ever_fit(cache_core& cache, std::size_t bytes) CUPOOL_UNLOCKED {
  const auto [capacity, charged] = read_limit(cache);
  return capacity == SIZE_MAX || count_blocks(cache).live_bytes + charged + bytes <= capacity;
}

/// The same beside all that the pool has. If a request fails even so, the machine is full.
inline bool has_room_for(cache_core& cache, std::size_t bytes) CUPOOL_UNLOCKED {
  const pool_guard guard{cache};
  return bytes <= cache.store.room();
}

inline void set_capacity(cache_core& cache, std::size_t bytes) CUPOOL_UNLOCKED {
  const pool_guard guard{cache};
  cache.store.capacity = std::min(bytes, cache.settings.capacity);
}

/// As many free pages make way, even without a limit, so that the process grows only if it has none.
inline bool charge(engine& cache, std::size_t bytes) CUPOOL_UNLOCKED {
  const driver_scope scope{cache.source->service};
  pool_lock lock{cache};
  const std::size_t excess =
      saturating_minus(cache.store.bytes() + cache.store.charged, cache.store.capacity);
  cache.supplies->release(lock, bytes + excess, waiting::forbidden);
  lock.unlocked([&] { cache.reclaimers.await(reclaimer::occasion::released_pages); });
  if (bytes > cache.store.room()) return false;
  cache.store.charged += bytes;
  return true;
}

inline void discharge(cache_core& cache, std::size_t bytes) noexcept CUPOOL_UNLOCKED {
  const pool_guard guard{cache};
  CUPOOL_ASSERT(bytes <= cache.store.charged);
  cache.store.charged -= bytes;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
