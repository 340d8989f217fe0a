// The driver's memory pools. All of these can block.
#pragma once

#include <algorithm>
#include <cupool/detail/base/sizes.hpp>
#include <cupool/properties.hpp>
#include <optional>

#include "faults.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// The driver reserves this much at a time. It rounds a pool's limit, and a trim's figure, up to that.
inline constexpr std::size_t driver_chunk = 32 * mebibyte;

/// How many chunks or pages a set of blocks keeps reserved is a matter of chance, and any cache changes the
/// draw. So that it does not refuse what a plain pool would have served, a cache may reserve this much beyond
/// its limit.
constexpr std::size_t margin_of(std::size_t limit) noexcept { return std::min(limit / 8, 3 * driver_chunk); }

/// Zero is none.
inline std::size_t native_limit(const memory_pool_properties& properties) noexcept {
  const std::size_t limit = properties.max_pool_size;
  return properties.cache && limit <= largest_request ? limit + margin_of(limit) : limit;
}

inline CUmemLocation native_location(location place) noexcept {
  CUmemLocation where{};
  where.id = place.id;
  if (place.type == location::kind::device) where.type = CU_MEM_LOCATION_TYPE_DEVICE;
  if (place.type == location::kind::host) where.type = CU_MEM_LOCATION_TYPE_HOST;
  if (place.type == location::kind::numa) where.type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
  return where;
}

struct native_pool {
  CUmemoryPool handle = nullptr;
  location place;
  bool decompresses = false;
};

/// Creates `pool` at its place. If the driver refuses it decompression, it does without.
inline CUresult try_create_pool(native_pool& pool, memory_kind kind,
                                const memory_pool_properties& properties) CUPOOL_UNLOCKED {
  CUmemPoolProps request{};
  request.handleTypes = static_cast<CUmemAllocationHandleType>(properties.allocation_handle_type);
  request.location = native_location(pool.place);
  if (kind == memory_kind::managed) {
    request.allocType = static_cast<CUmemAllocationType>(managed_allocation_type);  // These refuse a maxSize.
  } else {
    request.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    request.maxSize = native_limit(properties);
  }
  const mutex_lock lock{pool_lifecycle_mutex()};
  request.usage = pool.decompresses ? CU_MEM_POOL_CREATE_USAGE_HW_DECOMPRESS : 0;
  const CUresult result = driver().pool_create(&pool.handle, &request);
  if (!pool.decompresses || (result != CUDA_ERROR_INVALID_VALUE && result != CUDA_ERROR_NOT_SUPPORTED))
    return result;
  pool.decompresses = false;
  request.usage = 0;
  return driver().pool_create(&pool.handle, &request);
}

/// A pool that is destroyed before its frees have ended never gives back its address space.
inline void destroy_pool(CUmemoryPool pool) noexcept CUPOOL_UNLOCKED {
  const relaxed_capture relaxed;
  const mutex_lock lock{pool_lifecycle_mutex()};
  driver().pool_destroy(pool);
}

/// Zero if the pool has no room.
inline CUdeviceptr allocate_from_pool(CUmemoryPool pool, std::size_t bytes, CUstream stream) CUPOOL_UNLOCKED {
  CUdeviceptr base = 0;
  const CUresult result = driver().pool_allocate(&base, bytes, pool, stream);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return 0;
  if (result != CUDA_SUCCESS) throw_cuda_error(result, driver().pool_allocate.symbol);
  return base;
}

inline void free_to_pool(CUdeviceptr base, CUstream stream) CUPOOL_UNLOCKED {
  driver().pool_free.or_throw(base, stream);
}

inline void trim_pool(CUmemoryPool pool, std::size_t keep) CUPOOL_UNLOCKED {
  driver().pool_trim.or_throw(pool, keep);
}

inline CUmemLocation device_location(int device) noexcept {
  return native_location(location::device(device));
}

enum class permission {
  denied = CU_MEM_ACCESS_FLAGS_PROT_NONE,
  read_only = CU_MEM_ACCESS_FLAGS_PROT_READ,
  granted = CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
};

inline CUmemAccessDesc access_request(int device, permission wanted) noexcept {
  return {device_location(device), static_cast<CUmemAccess_flags>(wanted)};
}

inline CUresult try_set_access(CUmemoryPool pool, int device, permission wanted) noexcept {
  const CUmemAccessDesc request = access_request(device, wanted);
  return driver().pool_set_access(pool, &request, 1);
}

inline void set_access(CUmemoryPool pool, int device, permission wanted) {
  if (const CUresult result = try_set_access(pool, device, wanted)) {
    throw_cuda_error(result, driver().pool_set_access.symbol);
  }
}

inline permission access_of(CUmemoryPool pool, int device) {
  CUmemLocation where = device_location(device);
  CUmemAccess_flags flags{};
  driver().pool_access.or_throw(&flags, pool, &where);
  return static_cast<permission>(flags);
}

inline bool has_access(CUmemoryPool pool, int device) {
  return access_of(pool, device) != permission::denied;
}

/// A new device pool inherits the peers of a destroyed one that had its address. So call this after creating
/// one, and before destroying it.
inline void revoke_peers(CUmemoryPool pool, int owner) {
  for (int device = device_count(); device-- > 0;) {
    if (device != owner && has_access(pool, device)) set_access(pool, device, permission::denied);
  }
}

/// Sizes have 64 bits to the driver, and the rest are `int`.
inline bool is_flag(CUmemPool_attribute attribute) noexcept {
  const int id = attribute;
  return id < CU_MEMPOOL_ATTR_RELEASE_THRESHOLD ||
         (id >= allocation_type_attribute && id != max_pool_size_attribute);
}

inline std::size_t read_attribute(CUmemoryPool pool, CUmemPool_attribute attribute) {
  int flag = 0;
  cuuint64_t size = 0;
  driver().pool_attribute.or_throw(pool, attribute, is_flag(attribute) ? static_cast<void*>(&flag) : &size);
  return is_flag(attribute) ? static_cast<std::size_t>(flag) : size;
}

inline void write_attribute(CUmemoryPool pool, CUmemPool_attribute attribute, std::size_t value) {
  int flag = value != 0 ? 1 : 0;
  cuuint64_t size = value;
  driver().pool_set_attribute.or_throw(pool, attribute,
                                       is_flag(attribute) ? static_cast<void*>(&flag) : &size);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
