// The pools that the process keeps beyond their handles.
//
// A pool's last handle may go while work, or a graph, still uses its freed memory. Waiting then could break a
// capture, so the ended pool stays here until a later call can return that memory.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <utility>

#include "../backing/pool_source.hpp"
#include "dedicated.hpp"
#include "pool_checks.hpp"
#include "pool_state.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

struct pool_registry {
  static constexpr const char* process_wide_name = "registry";

  /// All resources over one driver pool of the user's share a state, so that each can free the others'
  /// blocks.
  struct wrapped_pool {
    std::unique_ptr<pool_state> pool;
    std::size_t users = 0;  ///< First handles whose last copies have not been through `leave_wrapped_pool`.
  };

  /// It is held during a call that can block only while a pool is first wrapped.
  mutex lock;
  std::set<pool_state*> in_use CUPOOL_GUARDED_BY(lock);  ///< Those that have not ended, wrapped or not.
  std::list<std::unique_ptr<pool_state>> ended CUPOOL_GUARDED_BY(lock);
  /// The blocks that were live when their pool ended. They stay allocated: for good, or if they are plain,
  /// for as long as the context that is given.
  std::map<const void*, std::optional<context_ref>> abandoned CUPOOL_GUARDED_BY(lock);
  int sweeps CUPOOL_GUARDED_BY(lock) = 0;
  std::map<CUmemoryPool, wrapped_pool> wrapped CUPOOL_GUARDED_BY(lock);
};

inline pool_registry& registry() noexcept { return process_wide<pool_registry>(); }

/// Says whether it destroyed the pool.
inline bool try_to_destroy(std::unique_ptr<pool_state>& ended, waiting for_users) noexcept CUPOOL_UNLOCKED
    try {
  const driver_scope scope{ended->source().service};
  const bool is_checked = !ended->checks || ended->checks->has_ended(for_users);
  if (for_users == waiting::allowed) ended->dedicated->reclaim(reclaimer::occasion::exhaustion_or_trim);
  const pool_statistics dedicated = ended->dedicated_statistics();
  const bool has_idle = for_users == waiting::forbidden && dedicated.cached_bytes != 0;
  if (ended->cache.wind_down(for_users) && !has_idle && is_checked) ended.reset();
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

/// Ended pools on plain allocations keep them until something may wait for the device. The host never reports
/// exhaustion, so beyond these bounds the creation of a pool stands in for it.
inline bool ended_pools_keep_too_much() {
  constexpr std::size_t most_bytes = 1024 * mebibyte, most_pools = 32;
  std::size_t bytes = 0, pools = 0;
  pool_registry& all = registry();
  const mutex_lock lock{all.lock};
  for (const std::unique_ptr<pool_state>& pool : all.ended) {
    if (pool->source().can().releases_in_order) continue;
    bytes += pool->cache.statistics().cached_bytes;
    ++pools;
  }
  return bytes > most_bytes || pools > most_pools;
}

inline void end_pool(pool_state* pool, mutex_lock& lock) noexcept CUPOOL_UNANALYSED {
  registry().in_use.erase(pool);
  if (pool->cache.live_bytes() != 0 && !pool->is_lost()) {
    const std::optional<context_ref> owner = pool->source().owning_context();
    for (const block_info& item : pool->cache_snapshot().outstanding())
      registry().abandoned.insert_or_assign(item.address, owner);
  }
  registry().ended.emplace_back(pool);
  lock.unlock();
  sweep_ended_pools(waiting::forbidden);
}

inline void end_pool(pool_state* pool) noexcept {
  if (pool->checks) pool->checks->end();
  mutex_lock lock{registry().lock};
  end_pool(pool, lock);
}

/// A wrapped pool outlives its last resource while it has blocks, for the next resource over it to free.
inline void leave_wrapped_pool(pool_state* pool) noexcept {
  pool_registry& all = registry();
  mutex_lock lock{all.lock};
  const auto entry = all.wrapped.find(pool->source().handle());
  CUPOOL_ASSERT(entry != all.wrapped.end() && entry->second.users != 0);
  if (--entry->second.users != 0 || pool->cache.live_bytes() != 0) return;
  pool_state* const last = entry->second.pool.release();
  all.wrapped.erase(entry);
  end_pool(last, lock);
}

inline pool_ref open_wrapped_pool(pool_registry::wrapped_pool& entry) noexcept {
  const handle_counts::new_handle handle = entry.pool->handles.open();
  entry.users += handle.is_first ? 1 : 0;
  return {*entry.pool, handle.share};
}

inline bool is_abandoned(const void* pointer) {
  pool_registry& all = registry();
  const mutex_lock lock{all.lock};
  const auto found = all.abandoned.find(pointer);
  if (found == all.abandoned.end()) return false;
  if (!found->second || !found->second->destroyed()) return true;
  // A reset has freed it with all its fellows, and the driver hands their addresses out again.
  const unsigned long long ended = found->second->id;
  for (auto next = all.abandoned.begin(); next != all.abandoned.end();)
    next = next->second && next->second->id == ended ? all.abandoned.erase(next) : std::next(next);
  return false;
}

/// Whether any pool is still to be destroyed, after a sweep that waits for nothing.
inline bool has_ended_pools() {
  sweep_ended_pools(waiting::forbidden);
  pool_registry& all = registry();
  const mutex_lock lock{all.lock};
  return !all.ended.empty() || all.sweeps != 0;
}

/// Empty if its last handle is just going.
inline pool_ref open_pool(pool_registry& all, pool_state& pool) CUPOOL_REQUIRES(all.lock) {
  if (pool.source().can().has_other_users) return open_wrapped_pool(all.wrapped.at(pool.source().handle()));
  handle_share* const share = pool.handles.open_if_in_use();
  return share != nullptr ? pool_ref{pool, *share} : pool_ref{};
}

/// The usable pools that `matches` accepts.
template <class Matches>
std::vector<pool_ref> find_pools(Matches matches) {
  std::vector<pool_ref> found;  // Dropping a handle can take the registry's lock.
  pool_registry& all = registry();
  const mutex_lock lock{all.lock};
  found.reserve(all.in_use.size());
  for (pool_state* pool : all.in_use) {
    if (pool->is_lost() || !matches(*pool)) continue;
    if (pool_ref opened = open_pool(all, *pool)) found.push_back(std::move(opened));
  }
  return found;
}

/// The pool that has a segment or a dedicated block around `pointer`. Empty if there is none.
inline pool_ref find_pool_around(const void* pointer) {
  pool_registry& all = registry();
  const mutex_lock lock{all.lock};
  for (pool_state* pool : all.in_use) {
    if (pool->is_lost() || !(pool->has_dedicated_around(pointer) || pool->cache.spans(pointer))) continue;
    if (pool_ref opened = open_pool(all, *pool)) return opened;
  }
  return {};
}

}  // namespace detail
CUPOOL_END_NAMESPACE
