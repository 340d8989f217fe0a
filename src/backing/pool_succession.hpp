// The driver pool behind a source, and the one that it has replaced.
//
// A driver pool's limit is fixed. To get past it, a source goes on with a pool that has none, and the former
// one drains as its blocks are freed. A free needs no handle, so nothing else need know where a block is
// from.
#pragma once

#include <atomic>

#include "../driver/native_pool.hpp"
#include "high_water.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Thread-safe, and owns neither pool. To its callers, the two are one.
class pool_succession {
 public:
  void start(CUmemoryPool first) noexcept { present_ = first; }
  [[nodiscard]] CUmemoryPool present() const noexcept { return present_; }

  /// Gives `next` the settings of the present pool. At most once. If this throws, nothing has changed.
  void hand_over_to(CUmemoryPool next, location place) CUPOOL_UNLOCKED {
    const mutex_lock lock{settings_mutex_};
    for (const CUmemPool_attribute which :
         {CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES, CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC,
          CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD})
      write_attribute(next, which, read_attribute(present_, which));
    for (int device = device_count(); device-- > 0;) {
      const permission wanted = access_of(present_, device);
      if (place != location::device(device) && wanted != access_of(next, device))
        detail::set_access(next, device, wanted);
    }
    former_ = present_.load();
    present_ = next;
  }

  /// Zero if there is no room.
  CUdeviceptr allocate(std::size_t bytes, CUstream stream) CUPOOL_UNLOCKED {
    // Otherwise the two would add up, where one pool would have reused its memory.
    const bool drains =
        former_ != nullptr && read_attribute(former_, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) != 0;
    if (drains) trim_pool(former_, 0);
    const CUdeviceptr base = allocate_from_pool(present_, bytes, stream);
    if (drains) note_peaks();
    return base;
  }

  void trim_to(std::size_t keep) CUPOOL_UNLOCKED {
    if (former_ != nullptr) {
      trim_pool(former_, 0);
      keep = saturating_minus(keep, read_attribute(former_, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT));
    }
    trim_pool(present_, keep / driver_chunk * driver_chunk);
  }

  std::size_t attribute(CUmemPool_attribute which) {
    CUmemoryPool present = present_, former = former_;
    const std::size_t value = read_attribute(present, which);
    if (former == nullptr || former == present) return value;
    if (high_water* const peak = peak_of(which))
      return peak->raise_to(std::max(value, read_attribute(former, which)));
    const bool is_size =
        which == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT || which == CU_MEMPOOL_ATTR_USED_MEM_CURRENT;
    return is_size ? value + read_attribute(former, which) : value;
  }

  void set_attribute(CUmemPool_attribute which, std::size_t value) CUPOOL_UNLOCKED {
    const mutex_lock lock{settings_mutex_};
    for_each([&](CUmemoryPool pool) { write_attribute(pool, which, value); });
    if (high_water* const peak = peak_of(which)) peak->reset();
    if (former_ != nullptr) note_peaks();
  }

  void set_access(int device, permission wanted) CUPOOL_UNLOCKED {
    const mutex_lock lock{settings_mutex_};
    for_each([&](CUmemoryPool pool) { detail::set_access(pool, device, wanted); });
  }

  template <class Visit>
  void for_each(Visit visit) const {
    visit(present_.load());
    if (former_ != nullptr) visit(former_.load());
  }

 private:
  high_water* peak_of(CUmemPool_attribute which) noexcept {
    if (which == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) return &reserved_;
    return which == CU_MEMPOOL_ATTR_USED_MEM_HIGH ? &used_ : nullptr;
  }

  void note_peaks() noexcept try {
    reserved_.raise_to(attribute(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT));
    used_.raise_to(attribute(CU_MEMPOOL_ATTR_USED_MEM_CURRENT));
  } catch (...) {  // NOLINT(bugprone-empty-catch): the next reading makes up for it.
  }

  std::atomic<CUmemoryPool> present_{nullptr}, former_{nullptr};
  /// Guards the settings of both pools.
  mutex settings_mutex_;
  high_water reserved_, used_;  ///< Of the sums.
};

}  // namespace detail
CUPOOL_END_NAMESPACE
