// The birth and end of pools. A pool's last handle may go while work, or a graph, still uses its freed
// memory. Waiting then could break a capture, so the remains stay here until a later call can return them.
#pragma once

#include <cupool/detail/pool_state.hpp>
#include <cupool/detail/trace/recorder.hpp>
#include <list>
#include <map>
#include <memory>
#include <mutex>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

struct pool_registry {
  static constexpr const char* process_wide_name = "registry";

  struct remains {
    std::unique_ptr<pool_state> pool;
    bool trimmed = false;
    bool has_queued_waits = false;
  };

  /// All resources over one foreign pool share a state, so that each can free the others' blocks.
  struct view {
    std::unique_ptr<pool_state> pool;
    std::size_t users = 0;
  };

  std::mutex mutex;
  std::list<remains> ended;
  int sweeps = 0;
  std::map<CUmemoryPool, view> views;
};

inline pool_registry& registry() noexcept { return process_wide<pool_registry>(); }

/// Whether the frees on the service stream have ended. If so, the driver has been told.
inline bool service_is_idle(pool_state& pool, bool may_wait) {
  CUstream service = pool.home.service_stream();
  if (!may_wait && driver().stream_query(service) != CUDA_SUCCESS) return false;
  driver().stream_synchronize.checked(service);
  return true;
}

/// Returns what it can of an ended pool, and says whether that was all. Blocks that were never freed stay
/// allocated, as they do when a driver pool is destroyed.
inline bool wind_down(pool_registry::remains& ended, bool may_wait) {
  pool_state& pool = *ended.pool;
  const driver_scope scope{pool.home};
  shrink(pool, 0);
  if (pool.owns_native && !ended.trimmed) {
    // From now on, any synchronise in the program releases what has been freed.
    write_attribute(pool.native, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, 0);
    trim_native(pool, 0);
    ended.trimmed = true;
  }
  give_back_behind_fences(pool, ended.has_queued_waits);
  if (may_wait && find_pending_work(pool, wanted_memory::idle_segments).any()) {
    wait_for_everything(pool);
    shrink(pool, 0);
  }

  // A pool that is destroyed before its frees have ended never gives back its address space.
  const bool idle = !pool.owns_native || service_is_idle(pool, may_wait || !ended.has_queued_waits);
  if (!idle || has_leftovers(pool)) return false;
  // The next pool at this address would inherit the peers.
  if (pool.store.bytes() == 0) {
    for (const int peer : pool.peers()) set_access(pool.native, peer, false);
  }
  ended.pool.reset();
  return true;
}

inline void sweep_ended_pools(bool may_wait) noexcept {
  std::list<pool_registry::remains> ended;
  std::unique_lock lock{registry().mutex};
  while (may_wait && registry().sweeps != 0) {  // Another thread has some of them.
    lock.unlock();
    driver().pause();
    lock.lock();
  }
  ended.swap(registry().ended);
  ++registry().sweeps;
  lock.unlock();
  ended.remove_if([&](pool_registry::remains& item) {
    try {
      return wind_down(item, may_wait);
    } catch (...) {
      return false;
    }
  });
  lock.lock();
  --registry().sweeps;
  registry().ended.splice(registry().ended.begin(), ended);
}

inline void end_pool(pool_state* pool) noexcept {
  // After exit has begun, or in a forked child, even destroying the state would call the driver.
  if (!driver_usable()) return;
  std::unique_lock lock{registry().mutex};
  registry().ended.emplace_back().pool.reset(pool);
  lock.unlock();
  sweep_ended_pools(false);
}

inline std::unique_ptr<pool_state> new_state(pool_kind kind, int device) {
  trace::start_from_environment();
  auto pool = std::make_unique<pool_state>(kind, device);
  pool->reclaim_elsewhere = &sweep_ended_pools;
  return pool;
}

/// A pool is for the device of its `place` if that names one, and otherwise for the current one.
inline std::shared_ptr<pool_state> make_pool(pool_kind kind, location place,
                                             const memory_pool_properties& properties) {
  load_driver();
  const bool on_device = place.type == location::kind::device;
  if (on_device) require_device(place.id, creation_of(kind, place));
  const int device = on_device ? place.id : current_device();
  const auto create = [&](bool may_wait) -> std::shared_ptr<pool_state> {
    sweep_ended_pools(may_wait);
    std::unique_ptr<pool_state> pool = new_state(kind, device);
    pool->create(place, properties);
    return {pool.release(), &end_pool};
  };
  // Ended pools keep memory, and twice the GPU's size in address space, which runs out after a few hundred.
  try {
    return create(false);
  } catch (const out_of_memory&) {
    return create(true);
  } catch (const cuda_error& error) {
    if (error.code() != cudaErrorMemoryAllocation) throw;
    return create(true);
  }
}

/// A view outlives its last resource while it has blocks, for the next resource over the same pool to free.
inline void end_view(pool_state* pool) noexcept {
  if (!driver_usable()) return;
  std::unique_lock lock{registry().mutex};
  const auto entry = registry().views.find(pool->native);
  if (--entry->second.users != 0 || count_blocks(*pool).live_bytes != 0) return;
  pool_state* const last = entry->second.pool.release();
  registry().views.erase(entry);
  lock.unlock();
  end_pool(last);
}

inline std::shared_ptr<pool_state> make_view(pool_kind kind, CUmemoryPool native) {
  if (native == nullptr) refuse("wrap a null cudaMemPool_t", "pass no argument for the default pool");
  load_driver();
  std::unique_lock lock{registry().mutex};
  pool_registry::view& view = registry().views.try_emplace(native).first->second;
  if (view.pool == nullptr) {
    std::unique_ptr<pool_state> pool = new_state(kind, current_device());
    pool->wrap(native);
    view.pool = std::move(pool);
  }
  ++view.users;
  lock.unlock();
  return {view.pool.get(), &end_view};
}

}  // namespace detail
CUPOOL_END_NAMESPACE
