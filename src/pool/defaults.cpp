// The birth of the default pools.

#include <cupool/pools.hpp>

#include "../driver/service_context.hpp"
#include "default_table.hpp"
#include "environment.hpp"
#include "pool_state.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline void enter_default(memory_kind kind, int device, const pool_ref& pool) {
  default_table::pointer handle;
  if (kind == memory_kind::device) handle = std::make_shared<device_memory_pool>(pool);
  if (kind == memory_kind::pinned) handle = std::make_shared<pinned_memory_pool>(pool);
  if (kind == memory_kind::managed) handle = std::make_shared<managed_memory_pool>(pool);
  defaults().set({kind, device}, handle);
}

pool_ref default_pool(memory_kind kind, int device) {
  require_driver_usable();
  if (pool_ref found = defaults().find({kind, device}); found && !state_of(found).is_lost()) return found;

  load_driver();
  const mutex_lock creating{defaults().creating};
  if (pool_ref found = defaults().find({kind, device}); found && !state_of(found).is_lost()) return found;
  require_device(device, "use the default pool of device " + std::to_string(device));
  const device_scope scope{device};
  pool_ref made = make_pool(kind, kind == memory_kind::device ? location::device(device) : location::none(),
                            default_properties_from_environment(device), backing::driver_pool);
  state_of(made).is_own_default = true;
  enter_default(kind, device, made);
  return made;
}

memory_pool_base& lasting_default_pool(memory_kind kind, int device) {
  require_driver_usable();
  memory_pool_base* const kept = defaults().find_kept({kind, device});
  if (kept != nullptr && !state_of(*kept).is_lost()) return *kept;
  default_pool(kind, device);
  return defaults().keep({kind, device});
}

void set_default(memory_kind kind, int device, const memory_pool_base& pool) {
  if (!ref_of(pool).is_ours()) refuse_unlike_pool();
  load_driver();
  require_device(device, "set the default pool of device " + std::to_string(device));
  const mutex_lock creating{defaults().creating};
  enter_default(kind, device, ref_of(pool));
}

}  // namespace detail
CUPOOL_END_NAMESPACE
