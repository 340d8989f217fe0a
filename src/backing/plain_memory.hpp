// A pool's plain allocations: `cudaMalloc`, registered host memory, or `cudaMallocManaged`.
#pragma once

#include <atomic>
#include <cupool/detail/base/extent.hpp>
#include <map>

#include "../driver/plain_calls.hpp"
#include "../driver/service_context.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Thread-safe. The allocations belong to one life of a primary context, and end with it.
class plain_memory {
 public:
  enum class method { device, managed, registered, host };

  /// For later allocations of registered memory.
  std::atomic<inheritance> in_child{inheritance::none};

  /// It can never have more than `most_bytes`.
  plain_memory(method how, location place, context_ref context, std::size_t most_bytes) noexcept
      : how_{how}, place_{place}, context_{context}, most_bytes_{most_bytes} {}

  [[nodiscard]] location place() const noexcept { return place_; }
  [[nodiscard]] context_ref context() const noexcept { return context_; }
  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }
  [[nodiscard]] std::size_t most_bytes() const noexcept { return most_bytes_; }

  /// Usable at once. Zero if there is no room.
  std::uintptr_t allocate(std::size_t bytes) CUPOOL_UNLOCKED {
    // The kernel would rather kill the process than refuse.
    if (bytes > saturating_minus(most_bytes_, bytes_)) return 0;
    table made{{0, bytes}};
    table::node_type entry = made.extract(made.begin());
    const context_scope scope{context_.handle};
    const std::uintptr_t base = entry.key() = how_ == method::device    ? allocate_on_device(bytes)
                                              : how_ == method::managed ? allocate_managed(bytes, place_)
                                              : how_ == method::registered
                                                  ? allocate_registered(bytes, place_, in_child)
                                                  : allocate_on_host(bytes);
    if (base == 0) return 0;
    bytes_ += bytes;
    const mutex_lock lock{mutex_};
    table_.insert(std::move(entry));
    return base;
  }

  /// Frees the allocation that starts there, which waits for the whole device.
  void release(extent allocation) noexcept CUPOOL_UNLOCKED {
    {
      const mutex_lock lock{mutex_};
      leftovers_.insert(table_.extract(allocation.base));
    }
    finish_releasing();
  }

  /// Says whether all that was given to `release` is gone.
  bool finish_releasing() noexcept CUPOOL_UNLOCKED {
    table taken;
    mutex_lock lock{mutex_};
    taken.swap(leftovers_);
    lock.unlock();
    for (auto entry = taken.begin(); entry != taken.end();)
      entry = try_free({entry->first, entry->second}) ? taken.erase(entry) : std::next(entry);
    lock.lock();
    leftovers_.merge(taken);
    return leftovers_.empty();
  }

 private:
  using table = std::map<std::uintptr_t, std::size_t>;

  bool try_free(extent allocation) noexcept try {
    if (!context_.destroyed()) {  // Otherwise the address may be someone else's by now.
      const context_scope scope{context_.handle};
      const auto call = how_ == method::registered ? try_unregister
                        : how_ == method::host     ? try_free_on_host
                                                   : try_free_on_device;
      if (!call(allocation.base)) return false;
    }
    if (how_ == method::registered)
      unmap_host_pages(reinterpret_cast<void*>(allocation.base), allocation.size);
    bytes_ -= allocation.size;
    return true;
  } catch (...) {
    return false;
  }

  const method how_;
  const location place_;
  const context_ref context_;
  const std::size_t most_bytes_;
  std::atomic<std::size_t> bytes_{0};

  mutable mutex mutex_;
  table table_ CUPOOL_GUARDED_BY(mutex_);
  table leftovers_ CUPOOL_GUARDED_BY(mutex_);  ///< Out of use, but not yet freed.
};

}  // namespace detail
CUPOOL_END_NAMESPACE
