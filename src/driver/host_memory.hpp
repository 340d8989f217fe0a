// Host memory that stands in for device memory.
#pragma once

#include "plain_calls.hpp"
#include "virtual_memory.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline std::size_t host_room() { return driver().host_room(); }

inline unsigned host_cores() noexcept { return driver().cores(); }

inline void copy_on_host(std::uintptr_t to, std::uintptr_t from, std::size_t bytes) noexcept {
  driver().copy_on_host(to, from, bytes);
}

/// Ordinary memory, near `device` if the kernel allows. Zero if there is no room.
inline std::uintptr_t map_near(int device, std::size_t bytes) CUPOOL_UNLOCKED {
  const int node = device_attribute(CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, device);
  void* const base = map_host_pages(bytes);
  if (base != nullptr && node >= 0) driver().prefer_node(base, bytes, node);
  return reinterpret_cast<std::uintptr_t>(base);
}

/// Until `try_unregister`, in the current context.
inline bool try_register(extent mapping) noexcept CUPOOL_UNLOCKED {
  return driver().host_register(reinterpret_cast<void*>(mapping.base), mapping.size,
                                CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP) == CUDA_SUCCESS;
}

inline bool has_host_pages(int device) CUPOOL_UNLOCKED {
  return device_attribute(CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, device) != 0;
}

/// For pages that can lie beside those of `on_device`, in one block, and be shared as those can.
inline CUmemAllocationProp host_page_properties(const CUmemAllocationProp& on_device) CUPOOL_UNLOCKED {
  const int nearest = device_attribute(CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, on_device.location.id);
  CUmemAllocationProp wanted{};
  wanted.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  wanted.requestedHandleTypes = on_device.requestedHandleTypes;
  wanted.location = native_location(location::numa(std::max(nearest, 0)));
  return wanted;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
