// A limit that changes, and memory from elsewhere that counts against it.
#pragma once

#include "page_release.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

struct limit_reading {
  std::size_t capacity;
  std::size_t charged;
};

inline limit_reading read_limit(cache_state& cache) CUPOOL_UNLOCKED {
  const pool_guard guard{cache};
  return {cache.store.capacity, cache.store.charged};
}

inline void set_capacity(cache_state& cache, std::size_t bytes) CUPOOL_UNLOCKED {
  const pool_guard guard{cache};
  cache.store.capacity = std::min(bytes, cache.settings.capacity);
}

/// As many free pages make way, even without a limit, so that the process grows only if it has none.
inline bool charge(cache_state& cache, std::size_t bytes) CUPOOL_UNLOCKED {
  const driver_scope scope{cache.source->service};
  pool_lock lock{cache};
  if (cache.pages != nullptr) {
    const std::size_t excess =
        saturating_minus(cache.store.bytes() + cache.store.charged, cache.store.capacity);
    release_pages(lock, bytes + excess);
  }
  if (bytes > cache.store.room()) return false;
  cache.store.charged += bytes;
  return true;
}

inline void discharge(cache_state& cache, std::size_t bytes) noexcept CUPOOL_UNLOCKED {
  const pool_guard guard{cache};
  CUPOOL_ASSERT(bytes <= cache.store.charged);
  cache.store.charged -= bytes;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
