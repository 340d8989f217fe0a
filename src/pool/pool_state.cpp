// A pool's allocations and frees, besides the hit.

#include "pool_state.hpp"

#include "../host/host_side.hpp"
#include "dedicated.hpp"
#include "environment.hpp"
#include "neighbours.hpp"
#include "observed.hpp"
#include "pool_checks.hpp"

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
      checked_hits{properties.checks ? std::make_unique<stream_caches>() : nullptr},
      cache{cache_hits(), std::move(source), cache_settings_for(settings, can_be_lost, properties), *others},
      dedicated{std::make_shared<dedicated_blocks>(kind, settings.caching, properties.release_threshold,
                                                   cache, cache.source().service)},
      host{cache.source().can().remapper != nullptr ? std::make_unique<host_side>(cache, *others, is_asleep)
                                                    : nullptr},
      checks{properties.checks ? make_checks(properties) : nullptr},
      after_last_handle_{after_last_handle} {
  if (host) host->overflow.most_bytes = properties.overflow_size;
}

pool_state::~pool_state() = default;

/// The rest of the process cannot have what is in quarantine.
inline std::size_t quarantine_size_for(const pool_settings& pool) {
  if (const auto chosen = size_from_environment("CUPOOL_QUARANTINE_SIZE", pool.device, "create a pool"))
    return *chosen;
  if (pool.kind != memory_kind::device) return 256 * mebibyte;
  return std::min(1024 * mebibyte, percent_of_device_memory(100.0 / 32, pool.device));
}

std::shared_ptr<pool_checks> pool_state::make_checks(const memory_pool_properties& properties) {
  const driver_scope scope{source().service};
  check_settings wanted;
  if (properties.check_every_byte) wanted.of_large_blocks = coverage::every_byte;
  wanted.quarantine_size = quarantine_size_for(settings);
  // The driver exports only the start of an allocation, and an uncached block is known to be one.
  wanted.guards_fronts = settings.caching || (!can_be_lost && settings.handle_types == cudaMemHandleTypeNone);
  wanted.ends_with_context = can_be_lost;
  // Without concurrent access, the CPU may touch no managed memory while any kernel runs.
  const bool is_open =
      settings.kind == memory_kind::managed
          ? device_attribute(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS, settings.device) != 0
          : source().is_accessible_from(settings.device);
  auto made = std::make_shared<pool_checks>(cache, *checked_hits, *dedicated, wanted, is_open,
                                            [this] { return can_overflow(); });
  cache.add_reclaimer(made);
  return made;
}

pool_source& pool_state::source() const noexcept { return static_cast<pool_source&>(cache.source()); }

void* pool_front::allocate_on_miss(CUstream stream, std::size_t bytes, std::size_t alignment) {
  return static_cast<pool_state*>(this)->serve({stream, bytes, alignment});
}

void* pool_state::take_on_miss(const checked_request& wanted, overflow_use to_host) try {
  return wanted.for_room == waiting::allowed
             ? cache.allocate_on_miss(wanted.stream, wanted.bytes, wanted.alignment)
             : cache.try_allocate_on_miss(wanted.stream, wanted.bytes, wanted.alignment);
} catch (const out_of_memory&) {
  if (!host || to_host == overflow_use::forbidden) throw;
  if (void* found = host->allocate(wanted.stream, wanted.bytes, wanted.alignment)) return found;
  throw;
}

void* pool_state::serve(const checked_request& wanted, overflow_use to_host) {
  if (!checks) {
    void* const found = take_on_miss(wanted, to_host);
    if (found != nullptr && wanted.tag != block_tag::none) cache.set_tag(found, wanted.tag);
    return found;
  }
  return checks->of_cache.allocate(wanted, [&](std::size_t bytes, checker::attempt which) {
    if (which == checker::attempt::last)
      return take_on_miss({wanted.stream, bytes, wanted.alignment, block_tag::none, wanted.for_room},
                          to_host);
    const bool is_sane = bytes <= largest_request && wanted.alignment <= largest_request;
    void* const hit = is_sane ? checked_hits->try_allocate(wanted.stream, bytes, wanted.alignment) : nullptr;
    return hit != nullptr ? hit
                          : cache.allocate_if_room(wanted.stream, bytes, wanted.alignment, wanted.for_room);
  });
}

bool pool_state::resize(CUstream stream, void*& pointer, std::size_t bytes, block_tag tag) {
  const auto change = [&](void*& block, std::size_t size) { return cache.resize(stream, block, size); };
  if (checks) return checks->of_cache.resize(stream, pointer, bytes, change);
  if (tag == block_tag::none) return change(pointer, bytes);
  cache.set_tag(pointer, block_tag::none);
  const auto tag_again = [&](void** block) { cache.set_tag(*block, tag); };
  const std::unique_ptr<void*, decltype(tag_again)> at_return{&pointer, tag_again};
  return change(pointer, bytes);
}

block_cache& pool_state::cache_for_loan(const void* pointer, std::size_t bytes) {
  if (checks) checks->of_cache.note_loan(pointer, bytes);
  return cache;
}

void pool_state::sleep(const sleepers& who, contents what) {
  host_side& pages = require_pages("sleep");
  if (!checks || !who.has_pool) return pages.sleep(who, what);
  const std::lock_guard lock{checks->sleeping};
  try {
    checks->of_cache.suspend();
    pages.sleep(who, what);
  } catch (...) {
    if (!is_asleep) checks->of_cache.resume();
    throw;
  }
}

void pool_state::wake(const sleepers& who, backups afterwards) {
  host_side& pages = require_pages("wake");
  if (!checks) return pages.wake(who, afterwards);
  const std::lock_guard lock{checks->sleeping};
  give_way();
  pages.wake(who, afterwards);
  if (!is_asleep) checks->of_cache.resume();
}

void pool_state::give_way() const noexcept {
  if (checks) checks->of_cache.give_way(give_way_depth::finished);
}

std::vector<memory_fault> pool_state::check() const {
  if (!checks) return {};
  require_usable();
  return checks->examine();
}

void pool_state::reset_live_peak() {
  cache_hits().gauge.reset();
  dedicated->inspect([](dedicated_table& table) { table.reset_live_peak(); });
  if (!checks) return;
  checks->of_cache.reset_peak();
  checks->of_dedicated.reset_peak();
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
  if (checks) checks->of_cache.amend(now);
  if (!is_asleep) return now;
  now.cached_bytes = 0;
  if (host->keeps_contents()) now.host_bytes = now.live_bytes;
  return now;
}

pool_snapshot pool_state::cache_snapshot() const {
  pool_snapshot now = cache.snapshot();
  if (checks) checks->of_cache.amend(now);
  now.is_asleep = is_asleep;
  if (!now.is_asleep || !host->keeps_contents()) return now;
  for (segment_info& segment : now.segments) {
    for (block_info& item : segment.blocks) item.host_bytes = item.state == block_state::live ? item.size : 0;
  }
  return now;
}

inline void report_unchecked_free(void* pointer, std::size_t bytes) noexcept {
  report({pointer, bytes, "it was freed already, or is not the start of a block of this pool"});
}

void pool_front::deallocate_on_miss(CUstream stream, bool known_eager, void* pointer,
                                    std::size_t bytes) noexcept {
  pool_state& pool = *static_cast<pool_state*>(this);
  if (!pool.checks) return pool.cache.deallocate_on_miss(stream, known_eager, pointer, bytes);
  if (!pool.is_lost() && !pool.checks->of_cache.free(stream, pointer)) report_unchecked_free(pointer, bytes);
}

void pool_state::deallocate_loosely(unsigned long long stream_id, void* pointer, std::size_t bytes) noexcept {
  if (!checks) return cache.deallocate_loosely(stream_id, pointer);
  if (!is_lost() && !checks->of_cache.free_loosely(stream_id, pointer)) report_unchecked_free(pointer, bytes);
}

void pool_front::deallocate_with_care(CUstream stream, void* pointer, std::size_t bytes) noexcept {
  if (!driver_usable()) return note_late_free(pointer);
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
  if (limit < cache.limit()) give_way();
  const driver_scope scope{source().service};
  const mutex_lock lock{setting_limit_};
  source().set_limit(limit);
  cache.set_limit(limit);
}

void* pool_state::allocate_dedicated(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  require_usable();
  require_awake();
  return observed(id, bytes, nullptr, block_tag::none,
                  [&] { return checks ? checks->allocate_dedicated(bytes) : dedicated->allocate(bytes); });
}

void pool_state::observe_dedicated_free(void* pointer, CUstream stream) {
  if (allocation_observer* const observer = process().observer; observer != nullptr && owns(pointer))
    observer->freed(id, pointer, 0, stream);
}

bool pool_state::free_dedicated(void* pointer, CUstream stream) {
  observe_dedicated_free(pointer, stream);
  return is_checked_dedicated(pointer) ? free_checked_dedicated(pointer, stream)
                                       : dedicated->free(pointer, stream);
}

bool pool_state::is_checked_dedicated(const void* pointer) const {
  return checks && checks->of_dedicated.spans(pointer);
}

bool pool_state::free_checked_dedicated(void* pointer, CUstream stream) {
  if (checks->of_dedicated.live_block_around(pointer) != pointer) return false;
  if (stream != nullptr && is_capturing(stream) != false) return false;
  if (stream == nullptr) {
    // The program may have let any GPU reach such a block.
    for (CUcontext context : active_primary_contexts()) wait_as_a_free_does(context);
    if (CUcontext current = current_context().handle;
        current != nullptr && current != source().service.context())
      wait_as_a_free_does(current);
  }
  return checks->of_dedicated.free(stream, pointer);
}

bool pool_state::free_dedicated_later(void* pointer) {
  observe_dedicated_free(pointer, nullptr);
  return is_checked_dedicated(pointer) ? free_checked_dedicated(pointer, nullptr)
                                       : dedicated->free_later(pointer);
}

pool_statistics pool_state::dedicated_statistics() const {
  pool_statistics now = dedicated->inspect([](const dedicated_table& table) { return table.figures(); });
  if (checks) checks->of_dedicated.amend(now);
  return now;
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

bool pool_state::has_block_at(const void* pointer) const {
  return checks ? checks->of_cache.live_block_around(pointer) == pointer : cache.has_block_at(pointer);
}

bool pool_state::owns(const void* pointer) const {
  const auto is_live = [address = reinterpret_cast<std::uintptr_t>(pointer)](const dedicated_table& table) {
    const dedicated_allocation* const found = table.around(address);
    return found != nullptr && address - found->span.base < found->live_size;
  };
  if (!driver_usable()) return false;
  if (is_checked_dedicated(pointer)) return checks->of_dedicated.live_block_around(pointer) != nullptr;
  const bool in_cache = checks ? checks->of_cache.live_block_around(pointer) != nullptr : cache.owns(pointer);
  return in_cache || (dedicated->was_used() && dedicated->inspect(is_live));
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
