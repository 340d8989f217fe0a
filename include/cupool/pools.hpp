// The three kinds of pool, and each device's default ones.
#pragma once

#include <cupool/detail/registry.hpp>
#include <cupool/errors.hpp>
#include <cupool/properties.hpp>
#include <cupool/snapshot.hpp>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

CUPOOL_BEGIN_NAMESPACE

class memory_pool_base;

namespace detail {

/// May have another library's layout, so use only its `pool_interface`.
inline const std::shared_ptr<pool_state>& interface_of(const memory_pool_base& pool) noexcept;

inline const std::shared_ptr<pool_state>& state_of(const memory_pool_base& pool) {
  require_known_layout(*interface_of(pool));
  return interface_of(pool);
}

/// Selects the constructor that wraps someone else's driver pool.
struct foreign_pool {
  cudaMemPool_t handle;
};

inline int default_device() {
  load_driver();
  return current_device();
}

}  // namespace detail

/// A handle to a pool. Copies refer to the same pool, which lasts as long as any handle or resource does.
/// Every method is thread-safe.
class memory_pool_base {
 public:
  [[nodiscard]] cudaMemPool_t get() const noexcept { return state_->handle(); }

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
    detail::require_known_layout(*state_);
    detail::try_collect(*state_);
    return detail::take_snapshot(*state_);
  }

  /// `handler` runs, with no lock held, when an allocation is about to throw. It may free memory and return
  /// true for another try. An empty function removes it.
  void set_out_of_memory_handler(std::function<bool(const out_of_memory&)> handler) const {
    detail::require_driver_usable();
    detail::require_known_layout(*state_);
    decltype(state_->out_of_memory_handler) shared;
    if (handler) shared = std::make_shared<decltype(handler)>(std::move(handler));
    const std::lock_guard lock{state_->mutex};
    state_->out_of_memory_handler.swap(shared);
  }

  friend bool operator==(const memory_pool_base& a, const memory_pool_base& b) noexcept {
    return a.state_ == b.state_;
  }
  friend bool operator!=(const memory_pool_base& a, const memory_pool_base& b) noexcept { return !(a == b); }

 protected:
  memory_pool_base(detail::pool_kind kind, location place, const memory_pool_properties& properties)
      : state_{detail::make_pool(kind, place, properties)} {}
  memory_pool_base(detail::pool_kind kind, detail::foreign_pool native)
      : state_{detail::make_view(kind, native.handle)} {}

  // There are no moves, so that no handle is ever empty.
  memory_pool_base(const memory_pool_base&) noexcept = default;
  memory_pool_base& operator=(const memory_pool_base&) noexcept = default;
  ~memory_pool_base() = default;

 private:
  friend const std::shared_ptr<detail::pool_state>& detail::interface_of(
      const memory_pool_base& pool) noexcept;

  std::shared_ptr<detail::pool_state> state_;
};

inline const std::shared_ptr<detail::pool_state>& detail::interface_of(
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
      : memory_pool_base{detail::pool_kind::device, location::device(device), properties} {}
  explicit device_memory_pool(detail::foreign_pool native)
      : memory_pool_base{detail::pool_kind::device, native} {}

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
      : memory_pool_base{detail::pool_kind::pinned, location::none(), properties} {}
  explicit pinned_memory_pool(numa_node node, const memory_pool_properties& properties = {})
      : memory_pool_base{detail::pool_kind::pinned, location::numa(node.id), properties} {}
  explicit pinned_memory_pool(detail::foreign_pool native)
      : memory_pool_base{detail::pool_kind::pinned, native} {}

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
      : memory_pool_base{detail::pool_kind::managed, preferred, properties} {}
  explicit managed_memory_pool(detail::foreign_pool native)
      : memory_pool_base{detail::pool_kind::managed, native} {}

  [[nodiscard]] location preferred_location() const noexcept { return detail::interface_of(*this)->where(); }

  /// Whether there is a CUDA 13 driver, and every device has concurrent managed access.
  [[nodiscard]] static bool is_supported() noexcept {
    try {
      detail::load_driver();
      return detail::why_no_managed_pools().empty();
    } catch (...) {
      return false;
    }
  }
};

namespace detail {

struct default_pool_table {
  static constexpr const char* process_wide_name = "default pools";

  std::mutex creating;  ///< Taken first. Creation can block, and must not hold up the pools that exist.
  std::mutex mutex;
  std::map<int, device_memory_pool> device;
  std::map<int, pinned_memory_pool> pinned;
  std::map<int, managed_memory_pool> managed;
};

inline default_pool_table& default_pools() noexcept { return process_wide<default_pool_table>(); }

template <class Pool>
Pool& default_pool(std::map<int, Pool>& pools, int device) {
  load_driver();
  const auto existing = [&] {
    const std::lock_guard lock{default_pools().mutex};
    const auto found = pools.find(device);
    return found != pools.end() ? &found->second : nullptr;
  };
  if (Pool* const found = existing()) return *found;

  const std::lock_guard creating{default_pools().creating};
  if (Pool* const found = existing()) return *found;
  require_device(device, "use the default pool of device " + std::to_string(device));
  home_context home{device};
  const relaxed_capture relaxed;
  const context_guard guard{home.context()};
  const Pool made;
  const std::lock_guard lock{default_pools().mutex};
  return pools.emplace(device, made).first->second;
}

}  // namespace detail

/// cupool's own pools, not the driver's default ones. Each is made at first use and lasts until exit.
inline device_memory_pool& default_device_pool(int device = detail::default_device()) {
  return detail::default_pool(detail::default_pools().device, device);
}

/// On the NUMA node nearest `device`.
inline pinned_memory_pool& default_pinned_pool(int device = detail::default_device()) {
  return detail::default_pool(detail::default_pools().pinned, device);
}

/// With no preferred location.
inline managed_memory_pool& default_managed_pool(int device = detail::default_device()) {
  return detail::default_pool(detail::default_pools().managed, device);
}

CUPOOL_END_NAMESPACE
