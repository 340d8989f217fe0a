// The pools that the process keeps beyond their handles.
//
// A pool's last handle may go while work, or a graph, still uses its freed memory. Waiting then could break a
// capture, so the ended pool stays here until a later call can return that memory.
#pragma once

#include <cupool/detail/pool/pool_state.hpp>
#include <cupool/detail/source/memory_source.hpp>
#include <list>
#include <map>
#include <memory>
#include <utility>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

struct pool_registry {
  static constexpr const char* process_wide_name = "registry";

  /// All resources over one driver pool of the user's share a state, so that each can free the others'
  /// blocks.
  struct wrapped_pool {
    std::unique_ptr<pool_state> pool;
    std::size_t users = 0;
  };

  /// Held while a default pool is made, which can block, and must not hold up the pools that exist.
  mutex creating_default;
  mutex defaults_mutex;
  /// By kind and device. Each is a handle of the class for its kind.
  std::map<std::pair<memory_kind, int>, std::shared_ptr<void>> defaults CUPOOL_GUARDED_BY(defaults_mutex);

  mutex lock;
  std::list<std::unique_ptr<pool_state>> ended CUPOOL_GUARDED_BY(lock);
  int sweeps CUPOOL_GUARDED_BY(lock) = 0;
  std::map<CUmemoryPool, wrapped_pool> wrapped CUPOOL_GUARDED_BY(lock);
};

inline pool_registry& registry() noexcept { return process_wide<pool_registry>(); }

/// Says whether it destroyed the pool.
inline bool try_to_destroy(std::unique_ptr<pool_state>& ended, waiting for_users) noexcept CUPOOL_UNLOCKED
    try {
  const driver_scope scope{ended->cache.source().service};
  if (ended->cache.wind_down(for_users)) ended.reset();
  return ended == nullptr;
} catch (...) {
  return false;
}

inline void sweep_ended_pools(waiting for_users) noexcept CUPOOL_UNLOCKED {
  pool_registry& all = registry();
  std::list<std::unique_ptr<pool_state>> ended;
  mutex_lock lock{all.lock};
  while (for_users == waiting::allowed && all.sweeps != 0) {  // Another thread has some of them.
    lock.unlock();
    pause_for_gpu();
    lock.lock();
  }
  ended.swap(all.ended);
  ++all.sweeps;
  lock.unlock();
  ended.remove_if([&](std::unique_ptr<pool_state>& pool) { return try_to_destroy(pool, for_users); });
  lock.lock();
  --all.sweeps;
  all.ended.splice(all.ended.begin(), ended);
}

inline void end_pool(pool_state* pool) noexcept {
  // After exit has begun, or in a forked child, even destroying the state would call the driver.
  if (!driver_usable()) return;
  pool_registry& all = registry();
  mutex_lock lock{all.lock};
  all.ended.emplace_back(pool);
  lock.unlock();
  sweep_ended_pools(waiting::forbidden);
}

/// A wrapped pool outlives its last resource while it has blocks, for the next resource over it to free.
inline void leave_wrapped_pool(pool_state* pool) noexcept {
  if (!driver_usable()) return;
  pool_registry& all = registry();
  mutex_lock lock{all.lock};
  const auto entry = all.wrapped.find(pool->handle());
  CUPOOL_ASSERT(entry != all.wrapped.end() && entry->second.users != 0);
  if (--entry->second.users != 0 || pool->cache.live_bytes() != 0) return;
  pool_state* const last = entry->second.pool.release();
  all.wrapped.erase(entry);
  lock.unlock();
  end_pool(last);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
