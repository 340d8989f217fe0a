// A pool's methods, besides the hit.
#pragma once

#include <algorithm>
#include <cstring>
#include <cupool/detail/pool/dedicated.hpp>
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

/// Runs `allocate`, and tells the process's observer of the result.
template <class Allocate>
void* observed(std::uint64_t pool, std::size_t bytes, CUstream stream, Allocate allocate) {
  allocation_observer* const observer = process().observer;
  try {
    void* const found = allocate();
    if (observer != nullptr) observer->allocated(pool, found, bytes, stream);
    return found;
  } catch (const out_of_memory&) {
    if (observer != nullptr) observer->failed(pool, bytes, stream);
    throw;
  }
}

inline segment_info describe(const dedicated_allocation& item) {
  const auto at = [&](std::size_t offset) { return reinterpret_cast<void*>(item.span.base + offset); };
  segment_info info{at(0), item.span.size, segment_owner::synchronous, nullptr, {}};
  if (item.live_size != 0) info.blocks.push_back({at(0), item.live_size, block_state::live, nullptr});
  if (item.live_size != item.span.size)
    info.blocks.push_back({at(item.live_size), item.span.size - item.live_size, block_state::free, nullptr});
  return info;
}

/// What the dedicated blocks add to an attribute. Like cached ones, the idle ones count as used.
inline std::size_t dedicated_part_of(CUmemPool_attribute which, const pool_statistics& dedicated) noexcept {
  if (which == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT || which == CU_MEMPOOL_ATTR_USED_MEM_CURRENT)
    return dedicated.reserved_bytes;
  const bool is_peak = which == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH || which == CU_MEMPOOL_ATTR_USED_MEM_HIGH;
  return is_peak ? dedicated.peak_reserved_bytes : 0;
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
      dedicated{std::make_shared<dedicated_blocks>(kind, settings.caching, properties.release_threshold,
                                                   cache, cache.source().service)},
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
  return observed(id, bytes, stream, [&] {
    const bool sane = bytes <= largest_request && alignment <= largest_request;
    void* const found = sane ? cache.try_allocate(stream, bytes, alignment) : nullptr;
    return found != nullptr ? found : cache.allocate_on_miss(stream, bytes, alignment);
  });
}

void pool_state::deallocate_with_care(CUstream stream, void* pointer, std::size_t bytes) noexcept {
  if (!driver_usable()) return;
  if (allocation_observer* observer = process().observer) observer->freed(id, pointer, bytes, stream);
  cache.deallocate(stream, pointer, bytes);
}

void* pool_state::allocate_dedicated(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  require_usable();
  return observed(id, bytes, nullptr, [&] { return dedicated->allocate(bytes); });
}

void pool_state::observe_dedicated_free(void* pointer, CUstream stream) {
  if (allocation_observer* const observer = process().observer; observer != nullptr && owns(pointer))
    observer->freed(id, pointer, 0, stream);
}

bool pool_state::free_dedicated(void* pointer, CUstream stream) {
  observe_dedicated_free(pointer, stream);
  return dedicated->free(pointer, stream);
}

bool pool_state::free_dedicated_in_batch(void* pointer) {
  observe_dedicated_free(pointer, nullptr);
  return dedicated->free_in_batch(pointer);
}

pool_statistics pool_state::dedicated_statistics() const {
  return dedicated->inspect([](const dedicated_table& table) { return table.figures(); });
}

bool pool_state::has_dedicated_around(const void* pointer) const {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  return dedicated->was_used() &&
         dedicated->inspect([&](const dedicated_table& table) { return table.around(address) != nullptr; });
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
  cache.trim_to(saturating_minus(bytes, dedicated_statistics().live_bytes));
}

std::size_t pool_state::attribute(CUmemPool_attribute which) {
  require_driver_usable();
  const driver_scope scope{cache.source().service};
  const std::optional<bool> decompresses = cache.source().decompresses();
  if (static_cast<int>(which) < allocation_type_attribute || !decompresses)
    return cache.source().attribute(which) + dedicated_part_of(which, dedicated_statistics());
  return fixed_attribute_of(settings, where(), *decompresses, which);
}

void pool_state::set_attribute(CUmemPool_attribute which, std::size_t value) {
  if ((which == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH || which == CU_MEMPOOL_ATTR_USED_MEM_HIGH) && value != 0) {
    refuse("set a high-water mark to " + std::to_string(value), "it can only be reset to 0");
  }
  require_driver_usable();
  const driver_scope scope{cache.source().service};
  cache.source().set_attribute(which, value);
  if (which == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) cache.set_threshold(dedicated->threshold = value);
  if (which == CU_MEMPOOL_ATTR_USED_MEM_HIGH) cache.reset_live_peak();
  dedicated->inspect([&](dedicated_table& table) {
    if (which == CU_MEMPOOL_ATTR_USED_MEM_HIGH) table.reset_live_peak();
    if (which == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) table.reset_reserved_peak();
  });
}

void pool_state::set_access_from(const int* devices, std::size_t count, int flags) {
  require_usable();
  const driver_scope scope{cache.source().service};
  const auto wanted = static_cast<permission>(flags);
  std::vector<int> changed;
  std::copy_if(devices, devices + count, std::back_inserter(changed),
               [&](int device) { return needs_change_of_access(*this, settings.kind, device, wanted); });
  for (const int device : changed) {
    cache.source().set_access_from(device, wanted);
    if (wanted != permission::denied) dedicated->open_to(device);
  }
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
  pool_statistics now = cache.statistics();
  const pool_statistics more = dedicated_statistics();
  for (const auto bytes :
       {&pool_statistics::live_bytes, &pool_statistics::cached_bytes, &pool_statistics::reserved_bytes,
        &pool_statistics::peak_live_bytes, &pool_statistics::peak_reserved_bytes})
    now.*bytes += more.*bytes;
  now.allocations += more.allocations;
  now.driver_calls += more.driver_calls;
  std::memcpy(result, &now, std::min(size, sizeof now));
}

backing pool_state::backing_in_effect() const noexcept { return cache.source().kind(); }

bool pool_state::owns(const void* pointer) {
  const auto is_live = [address = reinterpret_cast<std::uintptr_t>(pointer)](const dedicated_table& table) {
    const dedicated_allocation* const found = table.around(address);
    return found != nullptr && address - found->span.base < found->live_size;
  };
  return driver_usable() && (cache.owns(pointer) || (dedicated->was_used() && dedicated->inspect(is_live)));
}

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
  if (!settings.can_be_lost || !driver_usable()) return false;
  const std::optional<context_ref> owner = cache.source().owning_context();
  return owner && owner->status() == CUDA_ERROR_CONTEXT_IS_DESTROYED;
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
  pool_snapshot result = cache.snapshot();
  dedicated->inspect([&](const dedicated_table& table) {
    for (const auto& [base, item] : table.all()) result.segments.push_back(describe(item));
  });
  std::sort(result.segments.begin(), result.segments.end(),
            [](const segment_info& a, const segment_info& b) { return a.address < b.address; });
  return result;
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
