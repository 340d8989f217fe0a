// The plain values that describe a pool: its properties, place, attributes and statistics.
#pragma once

#include <driver_types.h>

#include <cstddef>
#include <cstdint>
#include <cupool/detail/base/abi.hpp>
#include <type_traits>
#include <utility>

CUPOOL_BEGIN_NAMESPACE

namespace detail {

/// Takes `cuda::device_ref` by its shape, since older CCCL releases lack it.
template <class Device>
using if_device_ref =
    std::enable_if_t<std::is_same_v<decltype(std::declval<const Device&>().get()), int>, int>;

}  // namespace detail

/// Every block is aligned to at least this, and its size is counted as a multiple of it.
inline constexpr std::size_t default_alignment = 256;

/// Where a pool's memory comes from.
enum class backing {
  automatic,    ///< What `CUPOOL_BACKING` names, if that can serve the pool. Otherwise `driver_pool`.
  driver_pool,  ///< The driver's pool, which `get()` returns.
  pages,        ///< Pages that cupool maps and moves itself. For device pools that cache.
  plain,        ///< Ordinary allocations, which every CUDA call accepts. For pools that are not shareable.
};

enum class peer_access { read_write, read_only };

/// What a sleep does with the data in a pool's blocks.
enum class contents { keep, discard };

/// What a wake does with the host memory that had the data. If that stays, it is pinned for the next round.
enum class backups { release, keep };

struct memory_pool_properties {
  /// Reserved when the pool is created.
  std::size_t initial_pool_size = 0;
  /// The most that the cache and the driver keep for reuse.
  std::size_t release_threshold = SIZE_MAX;
  /// Anything but `cudaMemHandleTypeNone` lets other processes import the pool.
  cudaMemAllocationHandleType allocation_handle_type = cudaMemHandleTypeNone;
  /// The limit on live plus cached bytes; 0 is none.
  std::size_t max_pool_size = 0;
  /// If false, every block is its own driver allocation.
  bool cache = true;
  /// One that is named here and cannot serve the pool is refused.
  cupool::backing backing = cupool::backing::automatic;
  /// The most host memory that may stand in for device memory when a request would otherwise throw. It needs
  /// `backing::pages`, and chooses that. With 0, `CUPOOL_OVERFLOW_SIZE` decides, and by default there is
  /// none.
  std::size_t overflow_size = 0;
  /// Finds overruns, uses after free and leaks. If it is false, `CUPOOL_CHECKS` decides.
  bool checks = false;
  /// Checks cover all of a large block, and not only a sample. It implies `checks`.
  bool check_every_byte = false;
};

struct numa_node {
  int id;
};

/// Where pinned memory is, or managed memory prefers to be.
struct location {
  enum class kind { none, device, host, numa };

  kind type = kind::none;
  int id = 0;

  static constexpr location none() noexcept { return {}; }
  static constexpr location device(int id) noexcept { return {kind::device, id}; }
  template <class Device, detail::if_device_ref<Device> = 0>
  static constexpr location device(Device ref) noexcept {
    return device(ref.get());
  }
  static constexpr location host() noexcept { return {kind::host, 0}; }
  static constexpr location numa(int node) noexcept { return {kind::numa, node}; }

  friend constexpr bool operator==(location a, location b) noexcept {
    return a.type == b.type && a.id == b.id;
  }
  friend constexpr bool operator!=(location a, location b) noexcept { return !(a == b); }
};

/// `peak_live_bytes` can miss a brief peak if several threads' calls overlap, or if memory passes between
/// threads over a thousand times a second. Both peaks add that of the blocks from `cupool::malloc`, which may
/// have come at another time.
struct pool_statistics {
  std::size_t live_bytes = 0;           ///< Allocated and not freed.
  std::size_t cached_bytes = 0;         ///< Taken from the driver but not live.
  std::size_t reserved_bytes = 0;       ///< What the pool holds of the machine's memory.
  std::size_t peak_reserved_bytes = 0;  ///< Reset by setting `attributes::reserved_mem_high` to 0.
  std::uint64_t allocations = 0;        ///< Since the pool was created.
  std::uint64_t driver_calls =
      0;  ///< Allocations and frees that reached the driver pool, and pages mapped or unmapped.
  std::size_t peak_live_bytes = 0;  ///< Reset by setting `attributes::used_mem_high` to 0.
  std::size_t host_bytes = 0;       ///< Of the live bytes: overflowed, or kept during a sleep.
};

namespace detail {

inline constexpr backing all_backings[]{backing::automatic, backing::driver_pool, backing::pages,
                                        backing::plain};

/// As `CUPOOL_BACKING` spells it.
constexpr const char* name_of(backing which) noexcept {
  if (which == backing::plain) return "plain";
  return which == backing::pages ? "pages" : which == backing::driver_pool ? "driver_pool" : "automatic";
}

/// The numbers of the attributes that CUDA 13.3 adds, which say how a pool was made.
enum fixed_attribute : int {
  allocation_type_attribute = 9,
  export_handle_types_attribute,
  location_id_attribute,
  location_type_attribute,
  max_pool_size_attribute,
  hw_decompress_attribute,
};

template <int Id, class Value, bool Settable>
struct pool_attribute {
  using type = Value;
};

}  // namespace detail

/// The driver pool's attributes, with any pages added to its sizes. Cached bytes count as used.
/// `reuse_allow_internal_dependencies` is off by default, since it lets the driver make streams wait for each
/// other. `from_native_handle` switches it off too.
namespace attributes {

inline constexpr detail::pool_attribute<cudaMemPoolReuseFollowEventDependencies, bool, true>
    reuse_follow_event_dependencies;
inline constexpr detail::pool_attribute<cudaMemPoolReuseAllowOpportunistic, bool, true>
    reuse_allow_opportunistic;
inline constexpr detail::pool_attribute<cudaMemPoolReuseAllowInternalDependencies, bool, true>
    reuse_allow_internal_dependencies;
inline constexpr detail::pool_attribute<cudaMemPoolAttrReleaseThreshold, std::size_t, true> release_threshold;
inline constexpr detail::pool_attribute<cudaMemPoolAttrReservedMemCurrent, std::size_t, false>
    reserved_mem_current;
inline constexpr detail::pool_attribute<cudaMemPoolAttrReservedMemHigh, std::size_t, true> reserved_mem_high;
inline constexpr detail::pool_attribute<cudaMemPoolAttrUsedMemCurrent, std::size_t, false> used_mem_current;
inline constexpr detail::pool_attribute<cudaMemPoolAttrUsedMemHigh, std::size_t, true> used_mem_high;

// cupool answers these itself, with any toolkit and driver, for the pools that it has created.
inline constexpr detail::pool_attribute<detail::allocation_type_attribute, cudaMemAllocationType, false>
    allocation_type;
inline constexpr detail::pool_attribute<detail::export_handle_types_attribute, cudaMemAllocationHandleType,
                                        false>
    export_handle_types;
inline constexpr detail::pool_attribute<detail::location_id_attribute, int, false> location_id;
inline constexpr detail::pool_attribute<detail::location_type_attribute, cudaMemLocationType, false>
    location_type;
inline constexpr detail::pool_attribute<detail::max_pool_size_attribute, std::size_t, false> max_pool_size;
inline constexpr detail::pool_attribute<detail::hw_decompress_attribute, bool, false> hw_decompress_enabled;

}  // namespace attributes
CUPOOL_END_NAMESPACE
