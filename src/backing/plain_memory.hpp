// A pool's plain allocations: `cudaMalloc`, registered host memory, or `cudaMallocManaged`.
#pragma once

#include <atomic>
#include <cupool/detail/base/extent.hpp>
#include <map>
#include <vector>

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

  [[nodiscard]] bool can_join() const noexcept {
    return how_ == method::registered && in_child == inheritance::shared;
  }

  /// Usable at once. Zero if there is no room.
  ///
  /// It takes over the memory of `parts`, for which it must be able to join. A copy cannot span two
  /// registrations, and ending one waits for the device. So theirs stay, unused, until the next release.
  std::uintptr_t allocate(std::size_t bytes, const std::vector<extent>& parts) CUPOOL_UNLOCKED {
    const std::vector<extent> reused = mappings_of(parts);
    table made{{0, {}}};
    table::node_type entry = made.extract(made.begin());
    allocation& fresh = entry.mapped();
    fresh.size = fresh.own_bytes = bytes;
    std::size_t added = bytes;
    for (const extent mapping : reused) added -= fresh.mappings.emplace_back(mapping.size);
    if (added != 0) fresh.mappings.push_back(added);
    // The kernel would rather kill the process than refuse.
    if (added > saturating_minus(most_bytes_, bytes_)) return 0;
    const context_scope scope{context_.handle};
    const std::uintptr_t base = entry.key() = how_ == method::device    ? allocate_on_device(bytes)
                                              : how_ == method::managed ? allocate_managed(bytes, place_)
                                              : how_ == method::registered
                                                  ? allocate_registered(bytes, place_, in_child, reused)
                                                  : allocate_on_host(bytes);
    if (base == 0) return 0;
    bytes_ += added;
    for (const extent part : parts) forget_residence(part);
    const mutex_lock lock{mutex_};
    for (const extent part : parts)
      leftovers_.insert(table_.extract(part.base)).position->second.own_bytes = 0;
    table_.insert(std::move(entry));
    return base;
  }

  /// Frees the allocation that starts there, which waits for the whole device.
  void release(extent span) noexcept CUPOOL_UNLOCKED {
    {
      const mutex_lock lock{mutex_};
      leftovers_.insert(table_.extract(span.base));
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
      entry = try_free(entry->first, entry->second) ? taken.erase(entry) : std::next(entry);
    lock.lock();
    leftovers_.merge(taken);
    return leftovers_.empty();
  }

 private:
  struct allocation {
    std::size_t size = 0;
    std::size_t own_bytes = 0;          ///< None, once another has its memory.
    std::vector<std::size_t> mappings;  ///< The sizes of those that make it up.
  };
  using table = std::map<std::uintptr_t, allocation>;

  [[nodiscard]] std::vector<extent> mappings_of(const std::vector<extent>& parts) const {
    std::vector<extent> all;
    const mutex_lock lock{mutex_};
    for (const extent part : parts) {
      std::uintptr_t next = part.base;
      for (const std::size_t size : table_.at(part.base).mappings)
        next = all.emplace_back(extent{next, size}).end();
    }
    return all;
  }

  bool try_free(std::uintptr_t base, const allocation& unused) noexcept try {
    if (!context_.destroyed()) {  // Otherwise the address may be someone else's by now.
      const context_scope scope{context_.handle};
      const auto call = how_ == method::registered ? try_unregister
                        : how_ == method::host     ? try_free_on_host
                                                   : try_free_on_device;
      if (!call(base)) return false;
    }
    if (how_ == method::registered) unmap_host_pages(reinterpret_cast<void*>(base), unused.size);
    bytes_ -= unused.own_bytes;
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
