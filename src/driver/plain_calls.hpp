// The allocations of `cudaMalloc`, `cudaMallocManaged` and `cudaHostRegister`, in the current context.
//
// On driver 580, no allocation here waits for running work, and every free waits for all of it. In relaxed
// mode, neither breaks a capture.
#pragma once

#include "../base/host_pages.hpp"
#include "native_pool.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Says whether there was room.
inline bool succeeded(CUresult result, const char* symbol) {
  if (result != CUDA_SUCCESS && result != CUDA_ERROR_OUT_OF_MEMORY) throw_cuda_error(result, symbol);
  return result == CUDA_SUCCESS;
}

// These give zero if there is no room.

inline std::uintptr_t allocate_on_device(std::size_t bytes) CUPOOL_UNLOCKED {
  CUdeviceptr base = 0;
  return succeeded(driver().device_allocate(&base, bytes), driver().device_allocate.symbol) ? base : 0;
}

inline std::uintptr_t allocate_managed(std::size_t bytes, location preferred) CUPOOL_UNLOCKED {
  CUdeviceptr base = 0;
  if (!succeeded(driver().managed_allocate(&base, bytes, CU_MEM_ATTACH_GLOBAL),
                 driver().managed_allocate.symbol))
    return 0;
  if (preferred == location::none()) return base;
  const CUresult result =
      driver().managed_advise(base, bytes, CU_MEM_ADVISE_SET_PREFERRED_LOCATION, native_location(preferred));
  if (result == CUDA_SUCCESS) return base;
  driver().device_free(base);
  throw_cuda_error(result, driver().managed_advise.symbol);
}

inline std::uintptr_t allocate_on_host(std::size_t bytes) CUPOOL_UNLOCKED {
  void* base = nullptr;
  const CUresult result =
      driver().host_allocate(&base, bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
  return succeeded(result, driver().host_allocate.symbol) ? reinterpret_cast<std::uintptr_t>(base) : 0;
}

/// It starts with the memory of the shared mappings in `reused`.
inline std::uintptr_t allocate_registered(std::size_t bytes, location place, inheritance in_child,
                                          const std::vector<extent>& reused) CUPOOL_UNLOCKED {
  struct call {
    void* base;
    std::size_t bytes;
    CUresult result;
  } made{map_host_pages(bytes, in_child), bytes, CUDA_ERROR_OUT_OF_MEMORY};
  if (made.base == nullptr) return 0;
  if (place.type == location::kind::numa) driver().prefer_node(made.base, bytes, place.id);
  const auto pin = [](void* context) {
    call& asked = *static_cast<call*>(context);
    asked.result = driver().host_register(asked.base, asked.bytes,
                                          CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
  };
  if (map_again(reused, made.base)) driver().populate(made.base, bytes, pin, &made);
  if (made.result != CUDA_SUCCESS) unmap_host_pages(made.base, bytes);
  return succeeded(made.result, driver().host_register.symbol) ? reinterpret_cast<std::uintptr_t>(made.base)
                                                               : 0;
}

/// Also for managed memory.
inline bool try_free_on_device(std::uintptr_t base) noexcept CUPOOL_UNLOCKED {
  return driver().device_free(base) == CUDA_SUCCESS;
}

inline bool try_free_on_host(std::uintptr_t base) noexcept CUPOOL_UNLOCKED {
  return driver().host_free(reinterpret_cast<void*>(base)) == CUDA_SUCCESS;
}

/// The pages stay mapped.
inline bool try_unregister(std::uintptr_t base) noexcept CUPOOL_UNLOCKED {
  return driver().host_unregister(reinterpret_cast<void*>(base)) == CUDA_SUCCESS;
}

/// Whether every GPU can use registered memory through the CPU's address.
inline bool all_devices_take_registered_memory() {
  for (int device = device_count(); device-- > 0;) {
    if (device_attribute(CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED, device) == 0 ||
        device_attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, device) == 0)
      return false;
  }
  return true;
}

/// A container can forbid the call, and a node can be closed to the process, or have no memory.
inline bool can_place_on_node(int node) {
  void* const probe = map_host_pages(zone);
  if (probe == nullptr) throw std::bad_alloc{};
  const bool accepted = driver().prefer_node(probe, zone, node);
  unmap_host_pages(probe, zone);
  return accepted;
}

/// Lets the current context reach all plain allocations of `owner`, whoever has made them.
inline void enable_peer_access(CUcontext owner) CUPOOL_UNLOCKED {
  const CUresult result = driver().enable_peer(owner, 0);
  if (result != CUDA_SUCCESS && result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
    throw_cuda_error(result, driver().enable_peer.symbol);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
