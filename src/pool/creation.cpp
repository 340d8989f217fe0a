// Giving a new pool its source, and entering it in the registry.

#include <cmath>
#include <cupool/detail/adapters/pool_calls.hpp>

#include "../backing/paged_source.hpp"
#include "../backing/plain_source.hpp"
#include "../base/observer.hpp"
#include "environment.hpp"
#include "registry.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Null if pages suit a pool with these settings.
inline const char* what_rules_out_pages(memory_kind kind, const memory_pool_properties& properties) noexcept {
  if (kind != memory_kind::device) return "only device pools can have it";
  if ((properties.allocation_handle_type & ~cudaMemHandleTypePosixFileDescriptor) != 0)
    return "pages are shared only by descriptor: allocation_handle_type must be cudaMemHandleTypeNone or "
           "cudaMemHandleTypePosixFileDescriptor";
  return properties.cache ? nullptr : "pages need the cache: cache must be true";
}

inline const char* what_rules_out(backing wanted, memory_kind kind,
                                  const memory_pool_properties& properties) noexcept {
  if (wanted == backing::pages) return what_rules_out_pages(kind, properties);
  if (wanted != backing::plain || properties.allocation_handle_type == cudaMemHandleTypeNone) return nullptr;
  return "such a pool cannot be shared: allocation_handle_type must be cudaMemHandleTypeNone";
}

inline std::unique_ptr<pool_source> make_source(memory_kind kind, location place, int device,
                                                const memory_pool_properties& properties, backing usual) {
  const bool named = properties.backing != backing::automatic;
  backing wanted = named ? properties.backing : backing_from_environment(usual);
  // A program that exports blocks by handle could not do that on pages.
  const bool is_shareable = properties.allocation_handle_type != cudaMemHandleTypeNone;
  if (!named && (is_shareable || what_rules_out(wanted, kind, properties) != nullptr)) wanted = usual;
  if (std::count(std::begin(all_backings), std::end(all_backings), wanted) == 0) {
    refuse(creation_of(kind, place),
           "backing " + std::to_string(static_cast<int>(wanted)) + " does not exist");
  }
  const char* const obstacle = what_rules_out(wanted, kind, properties);
  if (named && obstacle != nullptr)
    refuse(creation_of(kind, place) + " with backing::" + name_of(wanted), obstacle);
  const bool caching = properties.cache && environment_allows_cache();
  try {
    // Any program must still run when a tool or its user switches the cache off.
    if (wanted == backing::pages && obstacle == nullptr && caching)
      return std::make_unique<paged_source>(device, properties);
    if (wanted == backing::plain && obstacle == nullptr)
      return std::make_unique<plain_source>(kind, place, device, properties);
  } catch (const cuda_error& error) {
    if (named || error.code() != cudaErrorNotSupported) throw;
  }
  if (kind == memory_kind::device) return std::make_unique<device_source>(device, properties);
  return std::make_unique<owned_pool_source>(kind, place, device, properties);
}

/// Overflow needs pages. The property insists on them, while the variable only prefers them.
inline void provide_for_overflow(memory_kind kind, location place, memory_pool_properties& properties,
                                 backing& usual) {
  if (properties.overflow_size == 0) {
    if (kind != memory_kind::device) return;
    properties.overflow_size =
        size_from_environment("CUPOOL_OVERFLOW_SIZE", place.id, "create a pool").value_or(0);
    const bool is_shareable = properties.allocation_handle_type != cudaMemHandleTypeNone;
    if (properties.overflow_size != 0 && usual == backing::driver_pool && !is_shareable)
      usual = backing::pages;
    return;
  }
  const std::string action = creation_of(kind, place) + " with overflow_size";
  if (properties.backing != backing::automatic && properties.backing != backing::pages)
    refuse(action, std::string{"overflow needs the backing pages, not "} + name_of(properties.backing));
  if (const char* const obstacle = what_rules_out_pages(kind, properties)) refuse(action, obstacle);
  if (!has_host_pages(place.id)) unsupported(action, "the device cannot map pages of host memory");
  properties.backing = backing::pages;
}

inline pool_ref start_pool(memory_kind kind, std::unique_ptr<pool_source> source,
                           const memory_pool_properties& properties) {
  trace_if_environment_asks();
  auto* const made = new pool_state{kind, std::move(source), properties, &end_pool};
  pool_ref first{*made, made->handles.open().share};
  pool_registry& all = registry();
  const mutex_lock lock{all.lock};
  all.in_use.insert(made);
  return first;
}

pool_ref make_pool(memory_kind kind, location place, const memory_pool_properties& wanted, backing usual) {
  load_driver();
  const bool on_device = place.type == location::kind::device;
  if (on_device) require_device(place.id, creation_of(kind, place));
  const int device = on_device ? place.id : current_device();
  if (on_device && kind == memory_kind::pinned) place = location::none();
  memory_pool_properties properties = wanted;
  provide_for_overflow(kind, place, properties, usual);
  add_checks_from_environment(properties);
  const auto create = [&](waiting for_ended_pools) {
    sweep_ended_pools(for_ended_pools);
    return start_pool(kind, make_source(kind, place, device, properties, usual), properties);
  };
  // Ended pools keep memory, and twice the GPU's size in address space, which runs out after a few hundred.
  try {
    return create(ended_pools_keep_too_much() ? waiting::allowed : waiting::forbidden);
  } catch (const out_of_memory&) {
    return create(waiting::allowed);
  } catch (const cuda_error& error) {
    if (error.code() != cudaErrorMemoryAllocation) throw;
    return create(waiting::allowed);
  }
}

pool_ref wrap_pool(memory_kind kind, CUmemoryPool theirs) {
  if (theirs == nullptr) refuse("wrap a null cudaMemPool_t", "pass no argument for the default pool");
  load_driver();
  pool_registry& all = registry();
  const mutex_lock lock{all.lock};
  pool_registry::wrapped_pool& entry = all.wrapped[theirs];
  if (entry.pool == nullptr) {
    trace_if_environment_asks();
    memory_pool_properties uncached;
    uncached.cache = false;
    auto source = std::make_unique<wrapped_pool_source>(theirs, current_device());
    entry.pool = std::make_unique<pool_state>(kind, std::move(source), uncached, &leave_wrapped_pool);
  }
  all.in_use.insert(entry.pool.get());
  return open_wrapped_pool(entry);
}

pool_ref adopt_pool(memory_kind kind, CUmemoryPool theirs) {
  if (theirs == nullptr) refuse("take ownership of a null cudaMemPool_t", "there is no pool to own");
  load_driver();
  const relaxed_capture relaxed;
  // Older drivers do not say where a pool is, but its own device always has access.
  int device = current_device();
  for (int other = 0; kind == memory_kind::device && !has_access(theirs, device); device = other++) {
    if (other == device_count())
      refuse("take ownership of a pool as a device pool", "no device has access to it");
  }
  memory_pool_properties properties;
  properties.release_threshold = read_attribute(theirs, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD);
  add_checks_from_environment(properties);
  auto source = std::make_unique<owned_pool_source>(kind, theirs, device);
  owned_pool_source& adopted = *source;
  pool_ref made = start_pool(kind, std::move(source), properties);
  adopted.take_ownership();
  return made;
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

std::size_t percent_of_device_memory(double percent, int device) {
  if (std::isnan(percent) || percent <= 0 || percent > 100)
    detail::refuse("take " + std::to_string(percent) + "% of a device's memory",
                   "it must be above 0, and at most 100");
  detail::load_driver();
  detail::require_device(device, "ask for the memory of device " + std::to_string(device));
  const detail::device_scope scope{device};
  const auto total = static_cast<double>(detail::read_device_memory().total);
  return static_cast<std::size_t>(std::ceil(total * percent / 100));
}
CUPOOL_END_NAMESPACE
