// The pools that PyTorch and CuPy share: one of device memory and one of pinned memory for each device.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "framework_pool.hpp"

namespace cupool::python {

using detail::memory_kind;

/// Makes each pool at its first use, so that a process can still fork after `install`.
class pool_table {
 public:
  /// Never destroyed: the frameworks free until the process ends.
  static pool_table& instance() {
    static auto* const table = new pool_table;
    return *table;
  }

  /// Null if there is none yet.
  [[nodiscard]] framework_pool* find(memory_kind kind, int device) noexcept {
    return device >= 0 && device < most_devices ? slots(kind)[device].load() : nullptr;
  }

  framework_pool& get(memory_kind kind, int device) {
    framework_pool* const found = find(kind, device);
    return found != nullptr ? *found : create(kind, device);
  }

  template <class Visit>
  void for_each(memory_kind kind, Visit visit) {
    for (framework_pool* pool : slots(kind)) {
      if (pool != nullptr) visit(*pool);
    }
  }

  /// For each device pool.
  void set_max_pool_size(std::size_t bytes) {
    const std::lock_guard lock{mutex_};
    if (bytes == properties_.max_pool_size) return;
    for_each(memory_kind::device, [&](const framework_pool& pool) {
      detail::refuse("change max_pool_size to " + std::to_string(bytes),
                     "the pool of device " + std::to_string(pool.device()) +
                         " exists already; give the limit before the first allocation");
    });
    properties_.max_pool_size = bytes;
  }

 private:
  /// PyTorch numbers devices with a signed byte.
  static constexpr int most_devices = 128;
  using slot_array = std::array<std::atomic<framework_pool*>, most_devices>;

  slot_array& slots(memory_kind kind) noexcept { return kind == memory_kind::pinned ? pinned_ : device_; }

  framework_pool& create(memory_kind kind, int device) {
    detail::require_driver_usable();  // In a forked child, the mutex may be held for good.
    const std::lock_guard lock{mutex_};
    if (framework_pool* const found = find(kind, device)) return *found;

    const bool on_device = kind == memory_kind::device;
    auto made = std::make_unique<framework_pool>(
        pool_access::create(kind, device, on_device ? properties_ : memory_pool_properties{}));
    // The frameworks call cudaDeviceEnablePeerAccess, which does not cover pools, and then launch kernels
    // that reach across. A process that uses one GPU of many maps nothing into the others.
    if (on_device) {
      for_each(kind, [&](const framework_pool& other) {
        made->pool().enable_access_if_possible(other.device());
        other.pool().enable_access_if_possible(device);
      });
    }
    std::atomic<framework_pool*>& slot = slots(kind).at(device);
    slot = made.release();
    return *slot;
  }

  std::mutex mutex_;
  memory_pool_properties properties_;
  slot_array device_{};
  slot_array pinned_{};
};

}  // namespace cupool::python
