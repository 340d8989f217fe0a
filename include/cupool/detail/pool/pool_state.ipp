// A pool's methods, besides the hit.
#pragma once

#include <algorithm>
#include <cstring>
#include <cupool/detail/driver/event.hpp>
#include <cupool/detail/pool/environment.hpp>
#include <cupool/detail/pool/pool_state.hpp>
#include <cupool/detail/source/memory_source.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline cache_settings cache_settings_for(const pool_settings& pool,
                                         const memory_pool_properties& properties) noexcept {
  cache_settings result;
  result.caching = pool.caching;
  if (properties.max_pool_size != 0) result.capacity = properties.max_pool_size;
  result.threshold = properties.release_threshold;
  result.initial_size = properties.initial_pool_size;
  result.shareable = pool.handle_types != cudaMemHandleTypeNone;
  return result;
}

pool_state::pool_state(memory_kind kind, std::unique_ptr<memory_source> source,
                       const memory_pool_properties& properties,
                       void (*reclaim_ended_pools)(waiting) noexcept)
    : settings{kind, source->service.device(), properties.allocation_handle_type,
               properties.cache && environment_allows_cache()},
      cache{std::move(source), cache_settings_for(settings, properties), reclaim_ended_pools} {}

pool_state::~pool_state() = default;

void* pool_state::allocate(CUstream stream, std::size_t bytes, std::size_t alignment) {
  return allocate_inline(stream, bytes, alignment);
}

void pool_state::deallocate(CUstream stream, void* pointer, std::size_t bytes) noexcept {
  deallocate_inline(stream, pointer, bytes);
}

void* pool_state::allocate_with_care(CUstream stream, std::size_t bytes, std::size_t alignment) {
  if (alignment == 0 || (alignment & (alignment - 1)) != 0) {
    refuse("allocate with alignment " + std::to_string(alignment), "it must be a power of two");
  }
  if (bytes == 0) return nullptr;
  require_driver_usable();
  allocation_observer* const observer = process().observer;
  try {
    const bool sane = bytes <= largest_request && alignment <= largest_request;
    void* found = sane ? cache.try_allocate(stream, bytes, alignment) : nullptr;
    if (found == nullptr) found = cache.allocate_on_miss(stream, bytes, alignment);
    if (observer != nullptr) observer->allocated(id, found, bytes, stream);
    return found;
  } catch (const out_of_memory&) {
    if (observer != nullptr) observer->failed(id, bytes, stream);
    throw;
  }
}

void pool_state::deallocate_with_care(CUstream stream, void* pointer, std::size_t bytes) noexcept {
  if (!driver_usable()) return;
  if (allocation_observer* observer = process().observer) observer->freed(id, pointer, bytes, stream);
  cache.deallocate(stream, pointer, bytes);
}

void pool_state::record_stream(const void* pointer, CUstream stream) {
  if (pointer != nullptr && driver_usable()) cache.record_stream(pointer, stream);
}

void pool_state::record_use(const void* pointer, CUstream stream) {
  if (pointer != nullptr && driver_usable()) cache.record_use(pointer, stream);
}

CUmemoryPool pool_state::handle() const noexcept { return cache.source().handle(); }
int pool_state::device() const noexcept { return settings.device; }
location pool_state::where() const noexcept { return cache.source().place(); }

void pool_state::trim_to(std::size_t bytes) {
  require_driver_usable();
  cache.trim_to(bytes);
}

std::size_t pool_state::attribute(CUmemPool_attribute which) {
  require_driver_usable();
  const driver_scope scope{cache.source().service};
  return cache.source().attribute(which);
}

void pool_state::set_attribute(CUmemPool_attribute which, std::size_t value) {
  if ((which == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH || which == CU_MEMPOOL_ATTR_USED_MEM_HIGH) && value != 0) {
    refuse("set a high-water mark to " + std::to_string(value), "it can only be reset to 0");
  }
  require_driver_usable();
  const driver_scope scope{cache.source().service};
  cache.source().set_attribute(which, value);
  if (which == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) cache.set_threshold(value);
}

void pool_state::set_access_from(int device, bool granted) {
  require_driver_usable();
  const driver_scope scope{cache.source().service};
  const std::string action =
      (granted ? "enable" : "disable") + (" access from device " + std::to_string(device));
  require_device(device, action);
  if (settings.kind == memory_kind::managed) {
    if (!granted) refuse(action, "managed memory is accessible from every device");
    return;
  }
  if (where() == location::device(device)) {
    if (!granted) refuse(action, "the pool's memory is on that device");
    return;
  }
  if (granted) require_reachable_from(device, settings.kind, where(), action);
  cache.source().set_access_from(device, granted ? permission::granted : permission::denied);
}

bool pool_state::is_accessible_from(int device) {
  require_driver_usable();
  const driver_scope scope{cache.source().service};
  require_device(device, "query access from device " + std::to_string(device));
  return settings.kind == memory_kind::managed || cache.source().is_accessible_from(device);
}

void pool_state::statistics(pool_statistics* result, std::size_t size) {
  if (!driver_usable()) return;
  cache.refresh();
  const pool_statistics now = cache.statistics();
  std::memcpy(result, &now, std::min(size, sizeof now));
}

backing pool_state::backing_in_effect() const noexcept {
  return cache.source().pages() != nullptr ? backing::pages : backing::driver_pool;
}

pool_snapshot pool_state::snapshot() {
  cache.refresh();
  return cache.snapshot();
}

void pool_state::set_handler(out_of_memory_handler handler) {
  require_driver_usable();
  cache.set_handler(std::move(handler));
}

void pool_state::order_streams(CUstream earlier, CUstream later) const {
  require_driver_usable();
  const driver_scope scope{cache.source().service};
  if (identify(later).capturing() && !identify(earlier).capturing()) {
    // The wait would invalidate the capture.
    refuse("order a capturing stream after one outside its capture", "call set_stream before the capture");
  }

  const unique_event event = [&] {
    // An event can be recorded only in the context that made it.
    const context_guard guard{regular_context_of(earlier).handle};
    return make_event();
  }();
  record_event(event.get(), earlier);
  make_wait(later, event.get());
}

pool_state& with_known_layout(pool_interface& pool) {
  if (pool.maker == &process()) return static_cast<pool_state&>(pool);
  refuse("use this pool here for more than allocating, freeing, trimming, statistics and settings",
         "it was made by a library with another release of cupool or another standard library ABI");
}

}  // namespace detail
CUPOOL_END_NAMESPACE
