// A pool's allocations and frees, besides the hit.

#include "pool_state.hpp"

#include "../host/host_side.hpp"
#include "dedicated.hpp"
#include "environment.hpp"
#include "neighbours.hpp"
#include "observed.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline cache_settings cache_settings_for(const pool_settings& pool, bool keeps_all,
                                         const memory_pool_properties& properties) noexcept {
  cache_settings result;
  result.caching = pool.caching;
  if (properties.max_pool_size != 0) result.limit = properties.max_pool_size;
  result.source_has_limit = pool.kind != memory_kind::managed;
  // Plain allocations go back only at a trim or exhaustion.
  if (!keeps_all) result.threshold = properties.release_threshold;
  result.initial_size = properties.initial_pool_size;
  result.shareable = pool.handle_types != cudaMemHandleTypeNone;
  return result;
}

pool_state::pool_state(memory_kind kind, std::unique_ptr<pool_source> source,
                       const memory_pool_properties& properties,
                       void (*after_last_handle)(pool_state*) noexcept)
    : pool_front{source->owning_context().has_value()},
      settings{kind, source->service.device(), properties.allocation_handle_type,
               properties.cache && environment_allows_cache()},
      others{std::make_unique<pool_neighbours>(id, settings)},
      cache{hits, std::move(source), cache_settings_for(settings, can_be_lost, properties), *others},
      dedicated{std::make_shared<dedicated_blocks>(kind, settings.caching, properties.release_threshold,
                                                   cache, cache.source().service)},
      host{cache.source().can().remapper != nullptr ? std::make_unique<host_side>(cache, *others, is_asleep)
                                                    : nullptr},
      after_last_handle_{after_last_handle} {
  if (host) host->overflow.most_bytes = properties.overflow_size;
}

pool_state::~pool_state() = default;

pool_source& pool_state::source() const noexcept { return static_cast<pool_source&>(cache.source()); }

void* pool_front::allocate_on_miss(CUstream stream, std::size_t bytes, std::size_t alignment) {
  return static_cast<pool_state*>(this)->allocate_or_overflow(stream, bytes, alignment);
}

void* pool_state::allocate_or_overflow(CUstream stream, std::size_t bytes, std::size_t alignment) try {
  return cache.allocate_on_miss(stream, bytes, alignment);
} catch (const out_of_memory&) {
  if (void* found = host ? host->allocate(stream, bytes, alignment) : nullptr) return found;
  throw;
}

bool pool_state::can_overflow() const noexcept { return host && host->overflow.most_bytes != 0; }

host_side& pool_state::require_pages(const char* action) const {
  require_usable();
  if (host) return *host;
  if (settings.kind != memory_kind::device) refuse(action, "only a device pool can");
  refuse(action, std::string{"only a pool on pages can, and this one's backing is "} +
                     name_of(source().kind()) +
                     (settings.caching ? ": create it with the backing pages" : ", since its cache is off"));
}

pool_statistics pool_state::cache_statistics() const {
  pool_statistics now = cache.statistics();
  if (!is_asleep) return now;
  now.cached_bytes = 0;
  if (host->keeps_contents()) now.host_bytes = now.live_bytes;
  return now;
}

pool_snapshot pool_state::cache_snapshot() const {
  pool_snapshot now = cache.snapshot();
  now.is_asleep = is_asleep;
  if (!now.is_asleep || !host->keeps_contents()) return now;
  for (segment_info& segment : now.segments) {
    for (block_info& item : segment.blocks) item.host_bytes = item.state == block_state::live ? item.size : 0;
  }
  return now;
}

void pool_front::deallocate_on_miss(CUstream stream, bool known_eager, void* pointer,
                                    std::size_t bytes) noexcept {
  static_cast<pool_state*>(this)->cache.deallocate_on_miss(stream, known_eager, pointer, bytes);
}

void pool_front::deallocate_with_care(CUstream stream, void* pointer, std::size_t bytes) noexcept {
  if (!driver_usable()) return;
  if (allocation_observer* observer = process().observer)
    observer->freed(static_cast<pool_state*>(this)->id, pointer, bytes, stream);
  deallocate_unobserved(stream, pointer, bytes);
}

void pool_front::drop_handle(handle_share& share) noexcept {
  auto* const pool = static_cast<pool_state*>(this);
  // After exit has begun, or in a forked child, even destroying the state would call the driver.
  if (driver_usable() && handles.drop(share)) pool->after_last_handle_(pool);
}

void pool_state::trim_on_device(std::size_t bytes) {
  require_driver_usable();
  cache.trim_to(saturating_minus(bytes, dedicated_statistics().live_bytes), trim_depth::everything);
}

std::size_t pool_state::max_pool_size() const {
  const std::size_t limit = cache.limit();
  return limit != SIZE_MAX ? limit : 0;
}

void pool_state::set_max_pool_size(std::size_t bytes) {
  require_usable();
  const std::size_t limit = bytes != 0 ? bytes : SIZE_MAX;
  const driver_scope scope{source().service};
  const mutex_lock lock{setting_limit_};
  source().set_limit(limit);
  cache.set_limit(limit);
}

void* pool_state::allocate_dedicated(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  require_usable();
  require_awake();
  return observed(id, bytes, nullptr, block_tag::none, [&] { return dedicated->allocate(bytes); });
}

void pool_state::observe_dedicated_free(void* pointer, CUstream stream) {
  if (allocation_observer* const observer = process().observer; observer != nullptr && owns(pointer))
    observer->freed(id, pointer, 0, stream);
}

bool pool_state::free_dedicated(void* pointer, CUstream stream) {
  observe_dedicated_free(pointer, stream);
  return dedicated->free(pointer, stream);
}

bool pool_state::free_dedicated_later(void* pointer) {
  observe_dedicated_free(pointer, nullptr);
  return dedicated->free_later(pointer);
}

pool_statistics pool_state::dedicated_statistics() const {
  return dedicated->inspect([](const dedicated_table& table) { return table.figures(); });
}

bool pool_state::has_dedicated_around(const void* pointer) const {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  return dedicated->was_used() &&
         dedicated->inspect([&](const dedicated_table& table) { return table.around(address) != nullptr; });
}

bool pool_state::is_accessible_from(int device) const {
  require_driver_usable();
  const driver_scope scope{source().service};
  require_device(device, "query access from device " + std::to_string(device));
  return settings.kind == memory_kind::managed || source().is_accessible_from(device);
}

bool pool_state::owns(const void* pointer) const {
  const auto is_live = [address = reinterpret_cast<std::uintptr_t>(pointer)](const dedicated_table& table) {
    const dedicated_allocation* const found = table.around(address);
    return found != nullptr && address - found->span.base < found->live_size;
  };
  return driver_usable() && (cache.owns(pointer) || (dedicated->was_used() && dedicated->inspect(is_live)));
}

bool pool_state::is_lost() const noexcept {
  if (!can_be_lost || !driver_usable()) return false;
  const std::optional<context_ref> owner = source().owning_context();
  return owner && owner->status() == CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

void pool_state::require_usable() const {
  require_driver_usable();
  if (!is_lost()) return;
  throw cuda_error{
      cudaErrorContextIsDestroyed,
      "cupool: a device reset has destroyed the memory of this pool with backing::plain: create a new pool"};
}

}  // namespace detail
CUPOOL_END_NAMESPACE
