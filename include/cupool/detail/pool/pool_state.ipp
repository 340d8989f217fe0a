// A pool's methods, besides the hit.
#pragma once

#include <algorithm>
#include <cstring>
#include <cupool/detail/pool/environment.hpp>
#include <cupool/detail/pool/pool_state.hpp>
#include <cupool/detail/pool/rules.hpp>
#include <cupool/detail/source/memory_source.hpp>
#include <iterator>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline cache_settings cache_settings_for(const pool_settings& pool,
                                         const memory_pool_properties& properties) noexcept {
  cache_settings result;
  result.caching = pool.caching;
  if (properties.max_pool_size != 0) result.capacity = properties.max_pool_size;
  // Plain allocations go back only at a trim or exhaustion.
  if (!pool.can_be_lost) result.threshold = properties.release_threshold;
  result.initial_size = properties.initial_pool_size;
  result.shareable = pool.handle_types != cudaMemHandleTypeNone;
  return result;
}

pool_state::pool_state(memory_kind kind, std::unique_ptr<memory_source> source,
                       const memory_pool_properties& properties,
                       void (*reclaim_ended_pools)(waiting) noexcept,
                       void (*after_last_handle)(pool_state*) noexcept)
    : settings{kind,
               source->service.device(),
               properties.allocation_handle_type,
               properties.cache && environment_allows_cache(),
               properties.max_pool_size,
               source->kind() == backing::plain},
      cache{std::move(source), cache_settings_for(settings, properties), reclaim_ended_pools},
      after_last_handle_{after_last_handle} {}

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
  require_usable();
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
  const std::optional<bool> decompresses = cache.source().decompresses();
  if (static_cast<int>(which) < allocation_type_attribute || !decompresses)
    return cache.source().attribute(which);
  return fixed_attribute_of(settings, where(), *decompresses, which);
}

void pool_state::set_attribute(CUmemPool_attribute which, std::size_t value) {
  if ((which == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH || which == CU_MEMPOOL_ATTR_USED_MEM_HIGH) && value != 0) {
    refuse("set a high-water mark to " + std::to_string(value), "it can only be reset to 0");
  }
  require_driver_usable();
  const driver_scope scope{cache.source().service};
  cache.source().set_attribute(which, value);
  if (which == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) cache.set_threshold(value);
  if (which == CU_MEMPOOL_ATTR_USED_MEM_HIGH) cache.reset_live_peak();
}

void pool_state::set_access_from(const int* devices, std::size_t count, int flags) {
  require_usable();
  const driver_scope scope{cache.source().service};
  const auto wanted = static_cast<permission>(flags);
  std::vector<int> changed;
  std::copy_if(devices, devices + count, std::back_inserter(changed),
               [&](int device) { return needs_change_of_access(*this, settings.kind, device, wanted); });
  for (const int device : changed) cache.source().set_access_from(device, wanted);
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

backing pool_state::backing_in_effect() const noexcept { return cache.source().kind(); }

bool pool_state::owns(const void* pointer) { return driver_usable() && cache.owns(pointer); }

bool pool_state::resize(CUstream stream, void*& pointer, std::size_t old_bytes, std::size_t bytes) {
  require_usable();
  if (backing_in_effect() == backing::driver_pool || std::min(old_bytes, bytes) <= largest_small_block)
    return false;
  allocation_observer* const observer = process().observer;
  if (observer == nullptr) return cache.resize(stream, pointer, bytes);
  // To an observer it is a free and an allocation, even if the block stays as it is.
  observer->freed(id, pointer, old_bytes, stream);
  try {
    const bool done = cache.resize(stream, pointer, bytes);
    observer->allocated(id, pointer, done ? bytes : old_bytes, stream);
    return done;
  } catch (...) {
    observer->allocated(id, pointer, old_bytes, stream);
    throw;
  }
}

bool pool_state::is_lost() const noexcept {
  return settings.can_be_lost && driver_usable() && cache.source().is_lost();
}

void pool_state::require_usable() const {
  require_driver_usable();
  if (!pool_state::is_lost()) return;
  throw cuda_error{
      cudaErrorContextIsDestroyed,
      "cupool: a device reset has destroyed the memory of this pool with backing::plain: create a new pool"};
}

void pool_state::drop_handle(handle_share& share) noexcept {
  // After exit has begun, or in a forked child, even destroying the state would call the driver.
  if (driver_usable() && handles.drop(share)) after_last_handle_(this);
}

pool_snapshot pool_state::snapshot() {
  cache.refresh();
  return cache.snapshot();
}

void pool_state::set_handler(out_of_memory_handler handler) {
  require_driver_usable();
  cache.set_handler(std::move(handler));
}

pool_state& with_known_layout(pool_interface& pool) {
  if (pool.maker == &process()) return static_cast<pool_state&>(pool);
  refuse("use this pool here for more than allocating, freeing, trimming, statistics and settings",
         "it was made by a library with another release of cupool or another standard library ABI");
}

}  // namespace detail
CUPOOL_END_NAMESPACE
