// Giving a new pool its source, and entering it in the registry.
#pragma once

#include <cupool/detail/pool/creation.hpp>
#include <cupool/detail/pool/environment.hpp>
#include <cupool/detail/pool/registry.hpp>
#include <cupool/detail/source/paged_source.hpp>
#include <cupool/trace.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Null if pages suit a pool with these settings.
inline const char* what_rules_out_pages(memory_kind kind, const memory_pool_properties& properties) noexcept {
  if (kind != memory_kind::device) return "only device pools can have it";
  if (properties.allocation_handle_type != cudaMemHandleTypeNone)
    return "pages cannot be shared: allocation_handle_type must be cudaMemHandleTypeNone";
  return properties.cache ? nullptr : "pages need the cache: cache must be true";
}

inline std::unique_ptr<memory_source> make_source(memory_kind kind, location place, int device,
                                                  const memory_pool_properties& properties, backing usual) {
  const bool named = properties.backing != backing::automatic;
  const backing wanted = named ? properties.backing : backing_from_environment(usual);
  if (wanted != backing::pages && wanted != backing::driver_pool) {
    refuse(creation_of(kind, place),
           "backing " + std::to_string(static_cast<int>(wanted)) + " does not exist");
  }
  const char* const obstacle = what_rules_out_pages(kind, properties);
  if (wanted == backing::pages && named && obstacle != nullptr)
    refuse(creation_of(kind, place) + " with backing::pages", obstacle);
  // Any program must still run when a tool or its user switches the cache off.
  if (wanted == backing::pages && obstacle == nullptr && environment_allows_cache()) {
    try {
      return std::make_unique<paged_source>(device, properties);
    } catch (const cuda_error& error) {
      if (named || error.code() != cudaErrorNotSupported) throw;
    }
  }
  return std::make_unique<owned_pool_source>(kind, place, device, properties);
}

std::shared_ptr<pool_interface> make_pool(memory_kind kind, location place,
                                          const memory_pool_properties& properties, backing usual) {
  load_driver();
  const bool on_device = place.type == location::kind::device;
  if (on_device) require_device(place.id, creation_of(kind, place));
  const int device = on_device ? place.id : current_device();
  const auto create = [&](waiting for_ended_pools) -> std::shared_ptr<pool_state> {
    sweep_ended_pools(for_ended_pools);
    trace_if_environment_asks();
    auto source = make_source(kind, place, device, properties, usual);
    return {new pool_state{kind, std::move(source), properties, &sweep_ended_pools}, &end_pool};
  };
  // Ended pools keep memory, and twice the GPU's size in address space, which runs out after a few hundred.
  try {
    return create(waiting::forbidden);
  } catch (const out_of_memory&) {
    return create(waiting::allowed);
  } catch (const cuda_error& error) {
    if (error.code() != cudaErrorMemoryAllocation) throw;
    return create(waiting::allowed);
  }
}

std::shared_ptr<pool_interface> wrap_pool(memory_kind kind, CUmemoryPool theirs) {
  if (theirs == nullptr) refuse("wrap a null cudaMemPool_t", "pass no argument for the default pool");
  load_driver();
  pool_registry& all = registry();
  mutex_lock lock{all.lock};
  pool_registry::wrapped_pool& entry = all.wrapped[theirs];
  if (entry.pool == nullptr) {
    trace_if_environment_asks();
    memory_pool_properties uncached;
    uncached.cache = false;
    auto source = std::make_unique<wrapped_pool_source>(theirs, current_device());
    entry.pool = std::make_unique<pool_state>(kind, std::move(source), uncached, &sweep_ended_pools);
  }
  ++entry.users;
  lock.unlock();
  return std::shared_ptr<pool_state>{entry.pool.get(), &leave_wrapped_pool};
}

void* default_pool(memory_kind kind, int device, std::shared_ptr<void> (*make)()) {
  load_driver();
  pool_registry& all = registry();
  const auto existing = [&] {
    const mutex_lock lock{all.defaults_mutex};
    const auto found = all.defaults.find({kind, device});
    return found != all.defaults.end() ? found->second.get() : nullptr;
  };
  if (void* const found = existing()) return found;

  const mutex_lock creating{all.creating_default};
  if (void* const found = existing()) return found;
  require_device(device, "use the default pool of device " + std::to_string(device));
  const device_scope scope{device};
  const std::shared_ptr<void> made = make();
  const mutex_lock lock{all.defaults_mutex};
  return (all.defaults[{kind, device}] = made).get();
}

int default_device() {
  load_driver();
  return current_device();
}

bool has_managed_pools() noexcept try {
  load_driver();
  return why_no_managed_pools().empty();
} catch (...) {
  return false;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
