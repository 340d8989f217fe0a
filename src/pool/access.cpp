// The methods of `pool_access` that need a source or the driver.

#include "access.hpp"

#include "../backing/pool_source.hpp"
#include "../base/observer.hpp"
#include "../host/host_side.hpp"
#include "observed.hpp"
#include "pool_checks.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

pool_access pool_access::create(memory_kind kind, int device, const memory_pool_properties& properties,
                                cupool::backing usual) {
  CUPOOL_ASSERT(kind != memory_kind::managed);
  load_driver();
  require_device(device, "allocate on device " + std::to_string(device));
  return pool_access{kind, device, properties, usual};
}

std::optional<int> pool_access::device_in_use() {
  return driver_started() && driver_usable() ? std::optional{current_device()} : std::nullopt;
}

location pool_access::place() const noexcept { return state().source().place(); }
bool pool_access::is_wrapped() const noexcept { return state().source().can().has_other_users; }
service_context& pool_access::service() const noexcept { return state().source().service; }
page_map* pool_access::pages() const noexcept { return state().source().can().remapper; }
void pool_access::share_with_children() const noexcept { state().source().share_with_children(); }

void pool_access::deallocate_loosely(CUstream stream, unsigned long long id, void* pointer,
                                     std::size_t bytes) const noexcept {
  if (!driver_usable()) return note_late_free(pointer);
  if (allocation_observer* observer = process().observer) observer->freed(this->id(), pointer, bytes, stream);
  state().deallocate_loosely(id, pointer, bytes);
}

void* pool_access::allocate_on_device(CUstream stream, std::size_t bytes) const {
  pool_state& pool = state();
  if (!pool.can_overflow()) return allocate(stream, bytes);
  pool.require_usable();
  pool.require_awake();
  // The request has not failed yet, so an observer hears only of a success.
  void* const found = pool.serve({stream, bytes}, overflow_use::forbidden);
  return observed(pool.id, bytes, stream, block_tag::none, [&] { return found; });
}

checker* pool_access::checks() const noexcept { return state().checks ? &state().checks->of_cache : nullptr; }

std::vector<checker*> pool_access::checkers() const {
  return state().checks ? std::vector{checks(), &state().checks->of_dedicated} : std::vector<checker*>{};
}

overflow_pages* pool_access::overflow() const noexcept {
  return state().host ? &state().host->overflow : nullptr;
}

void pool_access::set_overflow_size(std::size_t bytes) const noexcept {
  if (state().host) state().host->overflow.most_bytes = bytes;
}

std::size_t pool_access::overflow_size() const noexcept {
  return state().host ? state().host->overflow.most_bytes.load() : 0;
}

void pool_access::on_overflow(void (*listener)()) const noexcept {
  if (state().host) state().host->overflow.listener = listener;
}

bool pool_access::try_enable_access_from(int peer) const try {
  if (!can_access_peer(peer, settings().device)) return false;
  enable_access_from(peer);
  return true;
} catch (const cuda_error&) {
  return false;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
