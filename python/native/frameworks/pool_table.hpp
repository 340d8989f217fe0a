// The pools that the frameworks share: one of device memory and one of pinned memory for each device.
#pragma once

#include <string>
#include <variant>

#include "framework_pool.hpp"
#include "per_device.hpp"
#include "ucx.hpp"

namespace cupool::python {

/// Bytes, of which 0 is no limit, or a percentage of each device's memory.
using size_limit = std::variant<std::size_t, double>;

inline std::size_t bytes_of(size_limit limit, int device) {
  const double* const percent = std::get_if<double>(&limit);
  return percent != nullptr ? percent_of_device_memory(*percent, device) : std::get<std::size_t>(limit);
}

/// Makes each pool at its first use, so that a process can still fork after `install`.
class pool_table {
 public:
  /// See `pool_access::on_overflow`.
  explicit pool_table(void (*on_overflow)() = nullptr) noexcept : on_overflow_{on_overflow} {}

  /// Null if there is none yet.
  [[nodiscard]] framework_pool* find(memory_kind kind, int device) noexcept {
    return of(kind).pools.find(device);
  }

  framework_pool& get(memory_kind kind, int device) {
    return of(kind).pools.get(device, [&] { return create(kind, device); });
  }

  template <class Visit>
  void for_each(memory_kind kind, Visit visit) {
    of(kind).pools.for_each(visit);
  }

  /// For each device pool, present or future.
  void set_max_pool_size(size_limit limit) {
    const auto lock = device_.pools.lock();
    if (limit == device_.limit) return;
    for_each(memory_kind::device,
             [&](framework_pool& pool) { pool.pool().set_max_pool_size(bytes_of(limit, pool.device())); });
    device_.limit = limit;
  }

  /// The same. It overrides the environment.
  void set_overflow_size(size_limit most) {
    const auto lock = device_.pools.lock();
    for_each(memory_kind::device,
             [&](framework_pool& pool) { pool.pool().set_overflow_size(bytes_of(most, pool.device())); });
    overflow_size_ = most;
  }

  /// For all pools. Throws if one exists that lacks them.
  void require_checks(bool every_byte) {
    const auto of_device = device_.pools.lock(), of_pinned = pinned_.pools.lock();
    const auto require = [&](const framework_pool& pool) {
      const detail::checker* const checks = pool.pool().checks();
      if (checks != nullptr &&
          (!every_byte || checks->settings().of_large_blocks == detail::coverage::every_byte))
        return;
      throw std::runtime_error{
          "cupool: too late to switch checks on, because a framework has allocated from cupool: pass checks "
          "to the first install(), or set CUPOOL_CHECKS"};
    };
    for_each(memory_kind::device, require);
    for_each(memory_kind::pinned, require);
    has_checks_ = true;
    checks_every_byte_ = checks_every_byte_ || every_byte;
  }
  [[nodiscard]] bool requires_checks() const noexcept { return has_checks_; }

  /// For the pools that are still to be made, unless the environment names another.
  void set_pinned_backing(backing usual) {
    const auto lock = pinned_.pools.lock();
    pinned_.usual = usual;
  }

  /// CuPy copies between GPUs with cudaMemcpyAsync, which without peer access takes only plain allocations.
  /// So the pools that are still to be made get those where they need them, unless the environment objects.
  void expect_copies_between_devices() {
    const auto lock = device_.pools.lock();
    device_.copied_between_devices = true;
  }

  /// Lets other processes import the pages of the pools that are still to be made, unless UCX could then.
  void expect_sharing() {
    const auto lock = device_.pools.lock();
    device_.is_shared = true;
  }

  void set_audience(memory_kind kind, listener* audience) {
    const auto lock = of(kind).pools.lock();
    of(kind).audience = audience;
    for_each(kind, [&](framework_pool& pool) { pool.books().audience = audience; });
  }

 private:
  struct family {
    backing usual;
    size_limit limit{};
    bool copied_between_devices = false;
    bool is_shared = false;
    listener* audience = nullptr;
    per_device<framework_pool> pools{};
  };

  family& of(memory_kind kind) noexcept { return kind == memory_kind::pinned ? pinned_ : device_; }

  static bool reaches_all_others(int device) {
    detail::load_driver();
    detail::require_device(device, "allocate on device " + std::to_string(device));
    for (int other = detail::device_count(); other-- > 0;) {
      if (other != device && !detail::can_access_peer(device, other)) return false;
    }
    return true;
  }

  std::unique_ptr<framework_pool> create(memory_kind kind, int device) {
    const family& wanted = of(kind);
    const backing usual =
        wanted.copied_between_devices && !reaches_all_others(device) ? backing::plain : wanted.usual;
    memory_pool_properties properties;
    properties.max_pool_size = bytes_of(wanted.limit, device);
    properties.checks = has_checks_;
    properties.check_every_byte = checks_every_byte_;
    const pool_access pool = pool_access::create(kind, device, properties, usual);
    if (pool.pages() != nullptr && wanted.is_shared && keep_ucx_from_exporting())
      pool.pages()->make_shareable();
    if (kind == memory_kind::device && overflow_size_)
      pool.set_overflow_size(bytes_of(*overflow_size_, device));
    pool.on_overflow(on_overflow_);
    auto made = std::make_unique<framework_pool>(pool, captures_);
    made->books().audience = wanted.audience;
    // The frameworks call cudaDeviceEnablePeerAccess, which does not cover pools, and then launch kernels
    // that reach across. A process that uses one GPU of many maps nothing into the others. Nobody has asked
    // yet, so a refusal is no error.
    if (kind == memory_kind::device) {
      for_each(kind, [&](const framework_pool& other) {
        made->pool().try_enable_access_from(other.device());
        other.pool().try_enable_access_from(device);
        if (memory_keeper* const beside = other.keeper) beside->follow_peers();
      });
    }
    return made;
  }

  void (*const on_overflow_)();
  std::optional<size_limit> overflow_size_;
  std::atomic<bool> has_checks_{false}, checks_every_byte_{false};
  capture_log captures_;
  family device_{backing::pages};
  family pinned_{backing::driver_pool};
};

}  // namespace cupool::python
