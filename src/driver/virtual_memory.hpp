// Address ranges, and the physical pages that are mapped into them. All of these can block.
//
// On driver 580 none of them waits for running work. So the caller must know that nothing uses what it
// unmaps.
#pragma once

#include <cupool/detail/base/extent.hpp>

#include "native_pool.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

using page_handle = CUmemGenericAllocationHandle;

/// Pages do not ask for RDMA, so that no device can pin one that may later move.
inline CUmemAllocationProp page_properties(int device) {
  CUmemAllocationProp wanted{};
  wanted.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  wanted.location = device_location(device);
  if (has_decompression(device)) wanted.allocFlags.usage = CU_MEM_CREATE_USAGE_HW_DECOMPRESS;
  return wanted;
}

/// Empty if `device` can have pages.
inline std::string why_no_pages(int device) CUPOOL_UNLOCKED {
  const std::string name = "device " + std::to_string(device);
  if (device_attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, device) == 0)
    return name + " does not support virtual memory management";
  const CUmemAllocationProp wanted = page_properties(device);
  std::size_t step = 0;
  const CUresult result = driver().page_granularity(&step, &wanted, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  if (result != CUDA_SUCCESS) return name + " has no page size: " + error_name(result);
  return step != 0 && zone % step == 0 ? "" : name + " has no pages of " + readable_size(zone);
}

inline bool can_share_pages(int device) CUPOOL_UNLOCKED {
  return device_attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, device) != 0;
}

struct device_memory {
  std::size_t free = 0;
  std::size_t total = 0;
};

/// Of the current context's device.
inline device_memory read_device_memory() CUPOOL_UNLOCKED {
  device_memory now;
  driver().memory_info.or_throw(&now.free, &now.total);
  return now;
}

/// Zero if the driver refuses, for whatever reason.
inline std::uintptr_t try_reserve_addresses(std::size_t bytes) noexcept CUPOOL_UNLOCKED {
  CUdeviceptr base = 0;
  return driver().address_reserve(&base, bytes, zone, 0, 0) == CUDA_SUCCESS ? base : 0;
}

inline void free_addresses(extent reserved) noexcept CUPOOL_UNLOCKED {
  driver().address_free(reserved.base, reserved.size);
}

inline page_handle create_page(const CUmemAllocationProp& wanted, std::size_t bytes) CUPOOL_UNLOCKED {
  page_handle made = 0;
  driver().page_create.or_throw(&made, bytes, &wanted, 0);
  return made;
}

inline void release_page(page_handle page) noexcept CUPOOL_UNLOCKED { driver().page_release(page); }

/// A page is mapped whole, and may be mapped at several addresses at once.
inline void map_page(extent where, page_handle page) CUPOOL_UNLOCKED {
  driver().page_map.or_throw(where.base, where.size, 0, page, 0);
}

inline void unmap_page(extent where) CUPOOL_UNLOCKED { driver().page_unmap.or_throw(where.base, where.size); }

inline bool try_unmap_page(extent where) noexcept CUPOOL_UNLOCKED {
  return driver().page_unmap(where.base, where.size) == CUDA_SUCCESS;
}

/// `where` consists of whole mappings. A new one starts with no access, even from its own device.
inline void set_page_access(extent where, int device, permission wanted) CUPOOL_UNLOCKED {
  const CUmemAccessDesc request = access_request(device, wanted);
  driver().page_set_access.or_throw(where.base, where.size, &request, 1);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
