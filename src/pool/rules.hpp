// What follows from a pool's kind and place alone.
#pragma once

#include <string>

#include "../backing/pool_source.hpp"
#include "../driver/native_pool.hpp"
#include "pool_state.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// False if `device` has that access anyway. Throws if it cannot have it.
inline bool needs_change_of_access(const pool_state& pool, int device, permission wanted) {
  const memory_kind kind = pool.settings.kind;
  const location place = pool.source().place();
  const std::string action = (wanted == permission::denied      ? "disable"
                              : wanted == permission::read_only ? "enable read-only"
                                                                : "enable") +
                             (" access from device " + std::to_string(device));
  require_device(device, action);
  if (kind == memory_kind::managed || place == location::device(device)) {
    if (wanted == permission::granted) return false;
    refuse(action, kind == memory_kind::managed ? "managed memory is accessible from every device"
                                                : "the pool's memory is on that device");
  }
  if (kind == memory_kind::pinned && wanted == permission::read_only)
    refuse(action, "the driver offers that only for device memory");
  if (wanted != permission::denied && !(kind == memory_kind::pinned && pool.source().handle() == nullptr))
    require_reachable_from(device, kind, place, action);
  return true;
}

/// `which` is a `fixed_attribute`.
inline std::size_t fixed_attribute_of(const pool_state& pool, bool decompresses, int which) {
  const location place = pool.source().place();
  switch (which) {
    case allocation_type_attribute:
      return pool.settings.kind == memory_kind::managed ? managed_allocation_type
                                                        : int{CU_MEM_ALLOCATION_TYPE_PINNED};
    case export_handle_types_attribute:
      return pool.settings.handle_types;
    case location_id_attribute:
      return static_cast<std::size_t>(place.id);
    case location_type_attribute:
      return native_location(place).type;
    case max_pool_size_attribute:
      return pool.max_pool_size();
    default:
      return decompresses ? 1 : 0;
  }
}

}  // namespace detail
CUPOOL_END_NAMESPACE
