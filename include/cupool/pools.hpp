// The three kinds of pool, and each device's default ones.
#pragma once

#include <cupool/detail/base/function.hpp>
#include <cupool/detail/pool/creation.hpp>
#include <cupool/detail/pool/pool_state.hpp>
#include <cupool/errors.hpp>
#include <cupool/properties.hpp>
#include <cupool/snapshot.hpp>
#include <memory>

CUPOOL_BEGIN_NAMESPACE

class memory_pool_base;

namespace detail {

inline const std::shared_ptr<pool_interface>& interface_of(const memory_pool_base& pool) noexcept;

/// Selects the constructor that wraps someone else's driver pool.
struct foreign_pool {
  cudaMemPool_t handle;
};

}  // namespace detail

/// A handle to a pool. Copies refer to the same pool, which lasts as long as any handle or resource does.
/// Every method is thread-safe.
class memory_pool_base {
 public:
  /// With `backing::pages`, few blocks or none come from this pool, and its settings do not reach the rest.
  [[nodiscard]] cudaMemPool_t get() const noexcept { return state_->handle(); }

  /// The one in effect, which is never `automatic`.
  [[nodiscard]] cupool::backing backing() const noexcept {
    return state_->revision >= 2 ? state_->backing_in_effect() : cupool::backing::driver_pool;
  }

  /// Releases idle memory until at most `bytes` are reserved, or nothing idle is left. Waits for the work
  /// that still uses freed memory, if need be on the whole device, and so can invalidate an open capture.
  void trim_to(std::size_t bytes) const { state_->trim_to(bytes); }

  template <cudaMemPoolAttr Id, class Value, bool Settable>
  [[nodiscard]] Value attribute(detail::pool_attribute<Id, Value, Settable>) const {
    return static_cast<Value>(state_->attribute(static_cast<CUmemPool_attribute>(Id)));
  }

  template <cudaMemPoolAttr Id, class Value, bool Settable>
  void set_attribute(detail::pool_attribute<Id, Value, Settable>,
                     typename detail::pool_attribute<Id, Value, Settable>::type value) const {
    static_assert(Settable, "cupool: this attribute is read-only");
    state_->set_attribute(static_cast<CUmemPool_attribute>(Id), value);
  }

  /// Covers present and future blocks. cudaDeviceEnablePeerAccess does not apply to pools.
  void enable_access_from(int device) const { state_->set_access_from(device, true); }
  void disable_access_from(int device) const { state_->set_access_from(device, false); }
  [[nodiscard]] bool is_accessible_from(int device) const { return state_->is_accessible_from(device); }

  /// All zero after exit has begun, and in a forked child.
  [[nodiscard]] pool_statistics statistics() const {
    pool_statistics result;
    state_->statistics(&result, sizeof result);
    return result;
  }

  /// Empty after exit has begun, and in a forked child.
  [[nodiscard]] pool_snapshot snapshot() const {
    if (!detail::driver_usable()) return {};
    return detail::with_known_layout(*state_).snapshot();
  }

  /// `handler` runs, with no lock held, when an allocation is about to throw. It may free memory and return
  /// true for another try. An empty function removes it.
  void set_out_of_memory_handler(std::function<bool(const out_of_memory&)> handler) const {
    detail::process();  // Keeps the handler's library loaded.
    detail::with_known_layout(*state_).set_handler(std::move(handler));
  }

  friend bool operator==(const memory_pool_base& a, const memory_pool_base& b) noexcept {
    return a.state_ == b.state_;
  }
  friend bool operator!=(const memory_pool_base& a, const memory_pool_base& b) noexcept { return !(a == b); }

 protected:
  memory_pool_base(detail::memory_kind kind, location place, const memory_pool_properties& properties,
                   cupool::backing usual = cupool::backing::driver_pool)
      : state_{detail::make_pool(kind, place, properties, usual)} {}
  memory_pool_base(detail::memory_kind kind, detail::foreign_pool native)
      : state_{detail::wrap_pool(kind, native.handle)} {}

  // There are no moves, so that no handle is ever empty.
  memory_pool_base(const memory_pool_base&) noexcept = default;
  memory_pool_base& operator=(const memory_pool_base&) noexcept = default;
  ~memory_pool_base() = default;

 private:
  friend const std::shared_ptr<detail::pool_interface>& detail::interface_of(
      const memory_pool_base& pool) noexcept;

  std::shared_ptr<detail::pool_interface> state_;
};

inline const std::shared_ptr<detail::pool_interface>& detail::interface_of(
    const memory_pool_base& pool) noexcept {
  return pool.state_;
}

class device_memory_pool : public memory_pool_base {
 public:
  device_memory_pool() : device_memory_pool{memory_pool_properties{}} {}
  /// On the current device.
  explicit device_memory_pool(const memory_pool_properties& properties)
      : device_memory_pool{detail::default_device(), properties} {}
  explicit device_memory_pool(int device, const memory_pool_properties& properties = {})
      : memory_pool_base{detail::memory_kind::device, location::device(device), properties} {}
  explicit device_memory_pool(detail::foreign_pool native)
      : memory_pool_base{detail::memory_kind::device, native} {}

  /// For a wrapped pool, the device that was current when it was first wrapped.
  [[nodiscard]] int device() const noexcept { return detail::interface_of(*this)->device(); }
};

/// Page-locked host memory that every GPU can reach.
class pinned_memory_pool : public memory_pool_base {
 public:
  pinned_memory_pool() : pinned_memory_pool{memory_pool_properties{}} {}
  /// On the node nearest the current GPU. If that is unknown or refused, `numa_id` shows what was used
  /// instead.
  explicit pinned_memory_pool(const memory_pool_properties& properties)
      : memory_pool_base{detail::memory_kind::pinned, location::none(), properties} {}
  explicit pinned_memory_pool(numa_node node, const memory_pool_properties& properties = {})
      : memory_pool_base{detail::memory_kind::pinned, location::numa(node.id), properties} {}
  explicit pinned_memory_pool(detail::foreign_pool native)
      : memory_pool_base{detail::memory_kind::pinned, native} {}

  /// -1 if the pool is wrapped, or on no particular node.
  [[nodiscard]] int numa_id() const noexcept {
    const location place = detail::interface_of(*this)->where();
    return place.type == location::kind::numa ? place.id : -1;
  }
};

class managed_memory_pool : public memory_pool_base {
 public:
  managed_memory_pool() : managed_memory_pool{memory_pool_properties{}} {}
  explicit managed_memory_pool(const memory_pool_properties& properties)
      : managed_memory_pool{location::none(), properties} {}
  explicit managed_memory_pool(location preferred, const memory_pool_properties& properties = {})
      : memory_pool_base{detail::memory_kind::managed, preferred, properties} {}
  explicit managed_memory_pool(detail::foreign_pool native)
      : memory_pool_base{detail::memory_kind::managed, native} {}

  [[nodiscard]] location preferred_location() const noexcept { return detail::interface_of(*this)->where(); }

  /// Whether there is a CUDA 13 driver, and every device has concurrent managed access.
  [[nodiscard]] static bool is_supported() noexcept { return detail::has_managed_pools(); }
};

/// cupool's own pools, not the driver's default ones. Each is made at first use and lasts until exit.
CUPOOL_API device_memory_pool& default_device_pool(int device = detail::default_device());

/// On the NUMA node nearest `device`.
CUPOOL_API pinned_memory_pool& default_pinned_pool(int device = detail::default_device());

/// With no preferred location.
CUPOOL_API managed_memory_pool& default_managed_pool(int device = detail::default_device());

CUPOOL_END_NAMESPACE

#ifndef CUPOOL_COMPILED
#include <cupool/detail/pool/defaults.ipp>
#endif
