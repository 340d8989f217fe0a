// What a pool that has run out can get from the other pools of the process.
#pragma once

#include <algorithm>
#include <vector>

#include "../driver/virtual_memory.hpp"
#include "registry.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class pool_neighbours final : public neighbours {
 public:
  pool_neighbours(std::uint64_t pool, const pool_settings& settings) noexcept
      : id_{pool}, settings_{settings} {}

  void sweep_ended(waiting for_users) noexcept override { sweep_ended_pools(for_users); }

  /// The host never says how much it has left.
  bool could_make_room(std::size_t bytes) noexcept override try {
    if (settings_.kind != memory_kind::device) return true;
    const device_scope scope{settings_.device};
    const device_memory card = read_device_memory();
    if (bytes <= card.free || bytes > card.total) return bytes <= card.free;
    if (has_ended_pools()) return true;
    for (const pool_ref& handle : pools_nearby())
      bytes = saturating_minus(bytes, idle_bytes_of(state_of(handle)));
    if (bytes <= read_device_memory().free || !why_no_pages(settings_.device).empty()) return true;
    // Driver pools that cupool knows nothing of give up their idle memory for a page.
    release_page(create_page(page_properties(settings_.device), round_up(bytes, zone)));
    return true;
  } catch (const cuda_error& error) {
    return error.code() != cudaErrorMemoryAllocation;
  } catch (...) {
    return true;
  }

  bool make_way(std::size_t bytes, trim_depth depth) noexcept override try {
    if (card_has_room_for(bytes)) return false;
    bool any = false;
    for (const pool_ref& handle : pools_nearby()) {
      pool_state& other = state_of(handle);
      if (other.id == id_ || other.source().can().has_other_users || idle_bytes_of(other) == 0) continue;
      const std::size_t before = reserved_bytes_of(other);
      other.give_way();
      const std::size_t in_cache = other.cache.statistics().reserved_bytes;
      other.cache.trim_to(depth == trim_depth::everything ? 0 : saturating_minus(in_cache, bytes), depth);
      any = any || reserved_bytes_of(other) < before;
    }
    return any;
  } catch (...) {
    return true;
  }

 private:
  /// With the driver's rounding.
  [[nodiscard]] bool card_has_room_for(std::size_t bytes) const {
    if (settings_.kind != memory_kind::device) return false;
    const device_scope scope{settings_.device};
    return bytes + 2 * driver_chunk <= read_device_memory().free;
  }

  static std::size_t reserved_bytes_of(const pool_state& pool) {
    return pool.cache.statistics().reserved_bytes + pool.dedicated_statistics().reserved_bytes;
  }
  static std::size_t idle_bytes_of(const pool_state& pool) {
    pool_statistics now = pool.cache.statistics();
    if (pool.checks) pool.checks->of_cache.amend(now);
    return saturating_minus(now.reserved_bytes + now.host_bytes, now.live_bytes) +
           pool.dedicated_statistics().cached_bytes;
  }

  /// Those of its kind, on its device unless they are on the host. This one is among them.
  [[nodiscard]] std::vector<pool_ref> pools_nearby() const {
    return find_pools([&](const pool_state& pool) {
      return pool.settings.kind == settings_.kind &&
             (settings_.kind != memory_kind::device || pool.settings.device == settings_.device);
    });
  }

  const std::uint64_t id_;
  const pool_settings& settings_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
