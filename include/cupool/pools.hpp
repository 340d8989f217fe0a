// The three kinds of pool, and each device's default ones.
#pragma once

#include <cupool/checks.hpp>
#include <cupool/detail/adapters/allocating.hpp>
#include <cupool/detail/adapters/devices.hpp>
#include <cupool/detail/adapters/pool_calls.hpp>
#include <cupool/errors.hpp>
#include <cupool/properties.hpp>
#include <cupool/snapshot.hpp>
#include <functional>
#include <initializer_list>
#include <utility>

CUPOOL_BEGIN_NAMESPACE

namespace detail {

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
  /// Null with `backing::plain`. It changes when `max_pool_size` is first raised above what it was at first.
  [[nodiscard]] CUPOOL_API cudaMemPool_t get() const noexcept;

  /// The one in effect, which is never `automatic`.
  [[nodiscard]] CUPOOL_API cupool::backing backing() const noexcept;

  /// Releases idle memory until at most `bytes` are reserved, or nothing idle is left. Waits for the work
  /// that still uses freed memory, if need be on the whole device, and so can invalidate an open capture.
  CUPOOL_API void trim_to(std::size_t bytes) const;

  /// The same, as far as that needs no wait. It breaks no capture, and returns the bytes still reserved.
  CUPOOL_API std::size_t try_trim_to(std::size_t bytes) const;

  /// 0 is none.
  [[nodiscard]] CUPOOL_API std::size_t max_pool_size() const;

  /// No allocation takes the live bytes beyond it from now on. It does not wait: what the pool has beyond a
  /// lower limit goes back as far as `try_trim_to` can release it, now and at later calls.
  CUPOOL_API void set_max_pool_size(std::size_t bytes) const;

  /// For a pool on pages: waits for the device, and releases all of the pool's memory there. Its addresses
  /// stay reserved. Until `wake`, blocks can be freed, but neither used nor allocated.
  ///
  /// If the host has no room for the contents, it throws `out_of_memory`, and the pool stays awake.
  CUPOOL_API void sleep(contents what = contents::keep) const;

  /// Puts device memory behind the same addresses, and moves overflow there as far as it fits. No other
  /// thread may use the pool's blocks meanwhile.
  ///
  /// If the device has no room, it throws `out_of_memory`, and the pool stays asleep.
  CUPOOL_API void wake(backups afterwards = backups::release) const;

  [[nodiscard]] CUPOOL_API bool is_asleep() const;

  /// Waits for all work, and examines every block. Says whether no fault has gone to the handler since the
  /// last call. On a pool without checks, it does nothing.
  CUPOOL_API bool check() const;

  template <int Id, class Value, bool Settable>
  [[nodiscard]] Value attribute(detail::pool_attribute<Id, Value, Settable>) const {
    return static_cast<Value>(read_attribute(static_cast<CUmemPool_attribute>(Id)));
  }

  template <int Id, class Value, bool Settable>
  void set_attribute(detail::pool_attribute<Id, Value, Settable>,
                     typename detail::pool_attribute<Id, Value, Settable>::type value) const {
    static_assert(Settable, "cupool: this attribute is read-only");
    write_attribute(static_cast<CUmemPool_attribute>(Id), value);
  }

  // `devices` is a number, a `cuda::device_ref`, or a range or braced list of either. If one is refused, none
  // changes.

  /// Covers present and future blocks. cudaDeviceEnablePeerAccess does not apply to pools.
  void enable_access_from(int device) const { enable_access_from(device, peer_access::read_write); }
  template <class Devices, detail::if_devices<Devices> = 0>
  void enable_access_from(const Devices& devices, peer_access access) const {
    set_access(devices, access == peer_access::read_only ? CU_MEM_ACCESS_FLAGS_PROT_READ
                                                         : CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  }
  template <class Devices, detail::if_devices_but_no_number<Devices> = 0>
  void enable_access_from(const Devices& devices) const {
    enable_access_from(devices, peer_access::read_write);
  }
  template <class Device>
  void enable_access_from(std::initializer_list<Device> devices,
                          peer_access access = peer_access::read_write) const {
    enable_access_from(detail::numbers_of(devices), access);
  }

  void disable_access_from(int device) const { set_access(device, CU_MEM_ACCESS_FLAGS_PROT_NONE); }
  template <class Devices, detail::if_devices_but_no_number<Devices> = 0>
  void disable_access_from(const Devices& devices) const {
    set_access(devices, CU_MEM_ACCESS_FLAGS_PROT_NONE);
  }
  template <class Device>
  void disable_access_from(std::initializer_list<Device> devices) const {
    set_access(devices, CU_MEM_ACCESS_FLAGS_PROT_NONE);
  }

  /// Whether it can at least read.
  [[nodiscard]] CUPOOL_API bool is_accessible_from(int device) const;
  template <class Device, detail::if_device_ref<Device> = 0>
  [[nodiscard]] bool is_accessible_from(Device device) const {
    return is_accessible_from(device.get());
  }

  /// Whether `pointer`, which may be any, lies in a live block.
  [[nodiscard]] CUPOOL_API bool owns(const void* pointer) const;

  /// All zero after exit has begun, and in a forked child.
  [[nodiscard]] CUPOOL_API pool_statistics statistics() const;

  /// Empty after exit has begun, and in a forked child.
  [[nodiscard]] CUPOOL_API pool_snapshot snapshot() const;

  /// `handler` runs, with no lock held, when an allocation is about to throw. It may free memory and return
  /// true for another try. An empty function removes it.
  void set_out_of_memory_handler(std::function<bool(const out_of_memory&)> handler) const {
    detail::process();  // Keeps the handler's library loaded.
    set_handler(std::move(handler));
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
  explicit memory_pool_base(detail::pool_ref state) noexcept : state_{std::move(state)} {}

  // There are no moves, so that no handle is ever empty.
  memory_pool_base(const memory_pool_base&) noexcept = default;
  memory_pool_base& operator=(const memory_pool_base&) noexcept = default;
  ~memory_pool_base() = default;

 private:
  friend const detail::pool_ref& detail::ref_of(const memory_pool_base& pool) noexcept;

  template <class Devices>
  void set_access(const Devices& devices, CUmemAccess_flags flags) const {
    change_access(detail::numbers_of(devices), flags);
  }

  [[nodiscard]] CUPOOL_API std::size_t read_attribute(CUmemPool_attribute which) const;
  CUPOOL_API void write_attribute(CUmemPool_attribute which, std::size_t value) const;
  CUPOOL_API void change_access(const std::vector<int>& devices, CUmemAccess_flags flags) const;
  CUPOOL_API void set_handler(std::function<bool(const out_of_memory&)> handler) const;

  detail::pool_ref state_;
};

inline const detail::pool_ref& detail::ref_of(const memory_pool_base& pool) noexcept { return pool.state_; }

class device_memory_pool : public memory_pool_base,
                           public detail::allocating<device_memory_pool, cuda::mr::device_accessible> {
 public:
  device_memory_pool() : device_memory_pool{memory_pool_properties{}} {}
  /// On the current device.
  explicit device_memory_pool(const memory_pool_properties& properties)
      : device_memory_pool{detail::default_device(), properties} {}
  explicit device_memory_pool(int device, const memory_pool_properties& properties = {})
      : memory_pool_base{detail::memory_kind::device, location::device(device), properties} {}
  template <class Device, detail::if_device_ref<Device> = 0>
  explicit device_memory_pool(Device device, const memory_pool_properties& properties = {})
      : device_memory_pool{device.get(), properties} {}
  explicit device_memory_pool(detail::foreign_pool native)
      : memory_pool_base{detail::memory_kind::device, native} {}
  explicit device_memory_pool(detail::pool_ref state) noexcept : memory_pool_base{std::move(state)} {}

  /// Takes ownership of a driver pool of this kind, unless it throws. The pool keeps its release threshold.
  [[nodiscard]] static device_memory_pool from_native_handle(cudaMemPool_t native) {
    return device_memory_pool{detail::adopt_pool(detail::memory_kind::device, native)};
  }

  /// For a wrapped pool, the device that was current when it was first wrapped.
  [[nodiscard]] int device() const noexcept { return detail::device_of_pool(detail::ref_of(*this)); }
};

/// Page-locked host memory that every GPU can reach.
class pinned_memory_pool
    : public memory_pool_base,
      public detail::allocating<pinned_memory_pool, cuda::mr::device_accessible, cuda::mr::host_accessible> {
 public:
  pinned_memory_pool() : pinned_memory_pool{memory_pool_properties{}} {}
  /// On the node nearest the current GPU. If that is unknown or refused, `numa_id` shows what was used
  /// instead.
  explicit pinned_memory_pool(const memory_pool_properties& properties)
      : memory_pool_base{detail::memory_kind::pinned, location::none(), properties} {}
  explicit pinned_memory_pool(numa_node node, const memory_pool_properties& properties = {})
      : memory_pool_base{detail::memory_kind::pinned, location::numa(node.id), properties} {}
  /// `location::host()` is on no particular node, and `location::device(d)` on the one nearest that GPU.
  explicit pinned_memory_pool(location place, const memory_pool_properties& properties = {})
      : memory_pool_base{detail::memory_kind::pinned, place, properties} {}
  explicit pinned_memory_pool(detail::foreign_pool native)
      : memory_pool_base{detail::memory_kind::pinned, native} {}
  explicit pinned_memory_pool(detail::pool_ref state) noexcept : memory_pool_base{std::move(state)} {}

  /// Takes ownership of a driver pool of this kind, unless it throws. The pool keeps its release threshold.
  [[nodiscard]] static pinned_memory_pool from_native_handle(cudaMemPool_t native) {
    return pinned_memory_pool{detail::adopt_pool(detail::memory_kind::pinned, native)};
  }

  /// -1 if someone else has created the pool, or it is on no particular node.
  [[nodiscard]] int numa_id() const noexcept {
    const location place = detail::place_of_pool(detail::ref_of(*this));
    return place.type == location::kind::numa ? place.id : -1;
  }
};

class managed_memory_pool
    : public memory_pool_base,
      public detail::allocating<managed_memory_pool, cuda::mr::device_accessible, cuda::mr::host_accessible> {
 public:
  managed_memory_pool() : managed_memory_pool{memory_pool_properties{}} {}
  explicit managed_memory_pool(const memory_pool_properties& properties)
      : managed_memory_pool{location::none(), properties} {}
  explicit managed_memory_pool(location preferred, const memory_pool_properties& properties = {})
      : memory_pool_base{detail::memory_kind::managed, preferred, properties} {}
  explicit managed_memory_pool(detail::foreign_pool native)
      : memory_pool_base{detail::memory_kind::managed, native} {}
  explicit managed_memory_pool(detail::pool_ref state) noexcept : memory_pool_base{std::move(state)} {}

  /// Takes ownership of a driver pool of this kind, unless it throws. The pool keeps its release threshold.
  [[nodiscard]] static managed_memory_pool from_native_handle(cudaMemPool_t native) {
    return managed_memory_pool{detail::adopt_pool(detail::memory_kind::managed, native)};
  }

  [[nodiscard]] location preferred_location() const noexcept {
    return detail::place_of_pool(detail::ref_of(*this));
  }

  /// Whether the driver has managed pools: it is for CUDA 13, and every device has concurrent managed access.
  /// `backing::plain` needs neither.
  [[nodiscard]] static bool is_supported() noexcept { return detail::has_managed_pools(); }
};

/// For a limit. `percent` is above 0, and at most 100.
[[nodiscard]] CUPOOL_API std::size_t percent_of_device_memory(double percent,
                                                              int device = detail::default_device());

// The default pools are cupool's own, not the driver's. Each is made at first use. A reference to one stays
// valid until exit, and so its pool lasts that long too.

inline device_memory_pool& default_device_pool(int device = detail::default_device()) {
  return static_cast<device_memory_pool&>(detail::lasting_default_pool(detail::memory_kind::device, device));
}

/// Unless it was replaced, on the NUMA node nearest `device`.
inline pinned_memory_pool& default_pinned_pool(int device = detail::default_device()) {
  return static_cast<pinned_memory_pool&>(detail::lasting_default_pool(detail::memory_kind::pinned, device));
}

/// Unless it was replaced, with no preferred location.
inline managed_memory_pool& default_managed_pool(int device = detail::default_device()) {
  return static_cast<managed_memory_pool&>(
      detail::lasting_default_pool(detail::memory_kind::managed, device));
}

// These are thread-safe. Resources that exist keep their pool.

/// For the pool's own device.
inline void set_default_pool(const device_memory_pool& pool) {
  detail::set_default(detail::memory_kind::device, detail::device_of_pool(detail::ref_of(pool)), pool);
}
inline void set_default_pool(const pinned_memory_pool& pool, int device = detail::default_device()) {
  detail::set_default(detail::memory_kind::pinned, device, pool);
}
inline void set_default_pool(const managed_memory_pool& pool, int device = detail::default_device()) {
  detail::set_default(detail::memory_kind::managed, device, pool);
}

// The same for a `cuda::device_ref`.
template <class Device, detail::if_device_ref<Device> = 0>
device_memory_pool& default_device_pool(Device device) {
  return default_device_pool(device.get());
}
template <class Device, detail::if_device_ref<Device> = 0>
pinned_memory_pool& default_pinned_pool(Device device) {
  return default_pinned_pool(device.get());
}
template <class Device, detail::if_device_ref<Device> = 0>
managed_memory_pool& default_managed_pool(Device device) {
  return default_managed_pool(device.get());
}
template <class Pool, class Device, detail::if_device_ref<Device> = 0>
void set_default_pool(const Pool& pool, Device device) {
  set_default_pool(pool, device.get());
}

CUPOOL_END_NAMESPACE
