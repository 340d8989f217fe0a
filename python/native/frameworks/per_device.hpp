// One object for each device, made at its first use.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <src/driver/load.hpp>

namespace cupool::python {

/// PyTorch numbers devices with a signed byte.
inline constexpr int most_devices = 128;

/// Thread-safe. Reading takes no lock.
template <class T>
class per_device {
 public:
  per_device() = default;
  per_device(const per_device&) = delete;
  per_device& operator=(const per_device&) = delete;
  ~per_device() {
    for_each([](T& item) { delete &item; });
  }

  /// Null if there is none yet.
  [[nodiscard]] T* find(int device) const noexcept {
    return device >= 0 && device < most_devices ? by_device_[device].load() : nullptr;
  }

  /// `make` gives a `std::unique_ptr`, or throws if there is no such device. It runs under `lock`.
  template <class Make>
  T& get(int device, Make make) {
    if (T* const found = find(device)) return *found;
    detail::require_driver_usable();  // In a forked child, the mutex may be held for good.
    const std::lock_guard lock{mutex_};
    if (T* const found = find(device)) return *found;
    std::unique_ptr<T> made = make();
    std::atomic<T*>& slot = by_device_.at(device);
    by_age_[count_] = made.release();
    slot = by_age_[count_];
    return *by_age_[count_++];
  }

  /// Holds off `get`'s making.
  [[nodiscard]] std::unique_lock<std::mutex> lock() { return std::unique_lock{mutex_}; }

  /// Stops at the first that `accepts`.
  template <class Accepts>
  bool any(Accepts accepts) const {
    return std::any_of(by_age_.begin(), by_age_.begin() + count_, [&](T* item) { return accepts(*item); });
  }

  template <class Visit>
  void for_each(Visit visit) const {
    any([&](T& item) { return visit(item), false; });
  }

 private:
  std::mutex mutex_;
  std::array<std::atomic<T*>, most_devices> by_device_{};
  std::array<T*, most_devices> by_age_{};
  std::atomic<int> count_{0};
};

}  // namespace cupool::python
