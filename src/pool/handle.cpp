// The methods of a pool's handle, and what resources and buffers ask through one.

#include <algorithm>
#include <cupool/graph_group.hpp>
#include <cupool/pools.hpp>
#include <iterator>

#include "../backing/pool_source.hpp"
#include "../host/host_side.hpp"
#include "dedicated.hpp"
#include "pool_checks.hpp"
#include "pool_state.hpp"
#include "rules.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

constexpr const char* unlike_build =
    "it was made by a library with another release of cupool or another standard library ABI: build both "
    "alike";

void refuse_unlike_pool() { refuse("use this pool", unlike_build); }

void report_unlike_pool(void* pointer, std::size_t bytes) noexcept {
  if (pointer != nullptr) report({pointer, bytes, unlike_build});
}

int device_of_pool(const pool_ref& pool) { return state_of(pool).settings.device; }
location place_of_pool(const pool_ref& pool) { return state_of(pool).source().place(); }

void record_use_in_pool(const pool_ref& pool, const void* pointer, CUstream stream) {
  if (pointer != nullptr && driver_usable())
    state_of(pool).cache_for_loan(pointer).record_use(pointer, stream);
}

void record_stream_in_pool(const pool_ref& pool, const void* pointer, CUstream stream) {
  if (pointer != nullptr && driver_usable())
    state_of(pool).cache_for_loan(pointer).record_stream(pointer, stream);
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

}  // namespace detail

cudaMemPool_t memory_pool_base::get() const noexcept { return state_of(state_).source().handle(); }
backing memory_pool_base::backing() const noexcept { return state_of(state_).source().kind(); }
bool memory_pool_base::owns(const void* pointer) const { return state_of(state_).owns(pointer); }
bool memory_pool_base::is_accessible_from(int device) const {
  return state_of(state_).is_accessible_from(device);
}

void memory_pool_base::trim_to(std::size_t bytes) const {
  detail::pool_state& pool = state_of(state_);
  pool.trim_on_device(bytes);
  if (pool.host) pool.host->overflow.trim();
}

std::size_t memory_pool_base::try_trim_to(std::size_t bytes) const {
  detail::pool_state& pool = state_of(state_);
  detail::require_driver_usable();
  if (pool.cache.statistics().reserved_bytes > bytes) pool.give_way();
  pool.cache.trim_to(detail::saturating_minus(bytes, pool.dedicated_statistics().reserved_bytes),
                     detail::trim_depth::at_once);
  return pool.cache.statistics().reserved_bytes + pool.dedicated_statistics().reserved_bytes;
}

void memory_pool_base::sleep(contents what) const {
  detail::pool_state& pool = state_of(state_);
  pool.require_usable();
  if (pool.host && pool.dedicated_statistics().live_bytes != 0)
    detail::refuse("sleep", "the blocks from cupool::malloc are not on pages: free them first");
  pool.sleep({}, what);
}

void memory_pool_base::wake(backups afterwards) const {
  detail::pool_state& pool = state_of(state_);
  pool.require_usable();
  if (pool.host) pool.wake({}, afterwards);
}

bool memory_pool_base::is_asleep() const { return state_of(state_).is_asleep; }

bool memory_pool_base::check() const { return state_of(state_).check().empty(); }

std::size_t memory_pool_base::max_pool_size() const {
  detail::require_driver_usable();
  return state_of(state_).max_pool_size();
}

void memory_pool_base::set_max_pool_size(std::size_t bytes) const {
  state_of(state_).set_max_pool_size(bytes);
}

std::size_t memory_pool_base::read_attribute(CUmemPool_attribute which) const {
  detail::pool_state& pool = state_of(state_);
  detail::require_driver_usable();
  const detail::driver_scope scope{pool.source().service};
  const std::optional<bool> decompresses = pool.source().decompresses();
  if (static_cast<int>(which) < detail::allocation_type_attribute || !decompresses)
    return pool.source().attribute(which) + detail::dedicated_part_of(which, pool.dedicated_statistics());
  return detail::fixed_attribute_of(pool, *decompresses, which);
}

void memory_pool_base::write_attribute(CUmemPool_attribute which, std::size_t value) const {
  detail::pool_state& pool = state_of(state_);
  if ((which == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH || which == CU_MEMPOOL_ATTR_USED_MEM_HIGH) && value != 0) {
    detail::refuse("set a high-water mark to " + std::to_string(value), "it can only be reset to 0");
  }
  detail::require_driver_usable();
  const detail::driver_scope scope{pool.source().service};
  pool.source().set_attribute(which, value);
  if (which == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) pool.cache.set_threshold(pool.dedicated->threshold = value);
  if (which == CU_MEMPOOL_ATTR_USED_MEM_HIGH) pool.reset_live_peak();
  if (which == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)
    pool.dedicated->inspect([](detail::dedicated_table& table) { table.reset_reserved_peak(); });
}

void memory_pool_base::change_access(const std::vector<int>& devices, CUmemAccess_flags flags) const {
  detail::pool_state& pool = state_of(state_);
  pool.require_usable();
  const detail::driver_scope scope{pool.source().service};
  const auto wanted = static_cast<detail::permission>(flags);
  std::vector<int> changed;
  std::copy_if(devices.begin(), devices.end(), std::back_inserter(changed),
               [&](int device) { return detail::needs_change_of_access(pool, device, wanted); });
  for (const int device : changed) {
    const bool is_denied = wanted == detail::permission::denied;
    detail::pool_checks* const checks = device == pool.settings.device ? pool.checks.get() : nullptr;
    if (checks != nullptr && is_denied) checks->set_open_to_device(false);
    pool.source().set_access_from(device, wanted);
    if (checks != nullptr && !is_denied) checks->set_open_to_device(true);
    if (!is_denied) pool.dedicated->open_to(device);
  }
}

pool_statistics memory_pool_base::statistics() const {
  detail::pool_state& pool = state_of(state_);
  if (!detail::driver_usable()) return {};
  pool.cache.refresh();
  pool_statistics now = pool.cache_statistics();
  const pool_statistics more = pool.dedicated_statistics();
  for (const auto bytes :
       {&pool_statistics::live_bytes, &pool_statistics::cached_bytes, &pool_statistics::reserved_bytes,
        &pool_statistics::peak_live_bytes, &pool_statistics::peak_reserved_bytes})
    now.*bytes += more.*bytes;
  now.allocations += more.allocations;
  now.driver_calls += more.driver_calls;
  return now;
}

pool_snapshot memory_pool_base::snapshot() const {
  detail::pool_state& pool = state_of(state_);
  if (!detail::driver_usable()) return {};
  pool.cache.refresh();
  pool_snapshot result = pool.cache_snapshot();
  pool.dedicated->inspect([&](const detail::dedicated_table& table) {
    for (const auto& [base, item] : table.all()) result.segments.push_back(detail::describe(item));
  });
  if (pool.checks) pool.checks->of_dedicated.amend(result);
  std::sort(result.segments.begin(), result.segments.end(),
            [](const segment_info& a, const segment_info& b) { return a.address < b.address; });
  return result;
}

void memory_pool_base::set_handler(std::function<bool(const out_of_memory&)> handler) const {
  detail::pool_state& pool = state_of(state_);
  detail::require_driver_usable();
  pool.cache.set_handler(std::move(handler));
}

graph_group::graph_group(const memory_pool_base& pool)
    : pool_{detail::ref_of(pool)}, shared_{state_of(pool_).cache.make_group()} {}

void graph_group::join_on(CUstream stream) const { state_of(pool_).cache.join_group(shared_, stream); }

CUPOOL_END_NAMESPACE
