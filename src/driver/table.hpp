// The table of driver entry points, which is private to this folder. The simulated driver replaces it.
//
// The core uses the driver's API, whose calls are cheaper than the runtime's and leave no last error.
#pragma once

#include <cuda.h>

#include <atomic>
#include <chrono>
#include <cupool/detail/base/process_wide.hpp>
#include <cupool/detail/hit/stream_query.hpp>
#include <string>

#include "../base/mutex.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

std::string error_name(CUresult result);
[[noreturn]] void throw_missing(const char* symbol);

// clang-format off
#define CUPOOL_ENTRY_POINTS(X)                                                                                \
  X(init, "cuInit", unsigned)                                                                                 \
  X(version, "cuDriverGetVersion", int*)                                                                      \
  X(error_name, "cuGetErrorName", CUresult, const char**)                                                     \
  X(device_count, "cuDeviceGetCount", int*)                                                                   \
  X(device_attribute, "cuDeviceGetAttribute", int*, CUdevice_attribute, CUdevice)                             \
  X(device_can_access_peer, "cuDeviceCanAccessPeer", int*, CUdevice, CUdevice)                                \
  X(primary_retain, "cuDevicePrimaryCtxRetain", CUcontext*, CUdevice)                                         \
  X(primary_release, "cuDevicePrimaryCtxRelease_v2", CUdevice)                                                \
  X(primary_state, "cuDevicePrimaryCtxGetState", CUdevice, unsigned*, int*)                                   \
  X(context_current, "cuCtxGetCurrent", CUcontext*)                                                           \
  X(context_device, "cuCtxGetDevice", CUdevice*)                                                              \
  X(context_id, "cuCtxGetId", CUcontext, unsigned long long*)                                                 \
  X(context_push, "cuCtxPushCurrent_v2", CUcontext)                                                           \
  X(context_pop, "cuCtxPopCurrent_v2", CUcontext*)                                                            \
  X(context_synchronize, "cuCtxSynchronize", )                                                                \
  X(context_record_event, "cuCtxRecordEvent", CUcontext, CUevent)                                             \
  X(stream_create, "cuStreamCreate", CUstream*, unsigned)                                                     \
  X(stream_create_with_priority, "cuStreamCreateWithPriority", CUstream*, unsigned, int)                      \
  X(stream_destroy, "cuStreamDestroy_v2", CUstream)                                                           \
  X(stream_context, "cuStreamGetCtx_v2", CUstream, CUcontext*, CUgreenCtx*)                                   \
  X(stream_query, "cuStreamQuery", CUstream)                                                                  \
  X(stream_synchronize, "cuStreamSynchronize", CUstream)                                                      \
  X(stream_wait_event, "cuStreamWaitEvent", CUstream, CUevent, unsigned)                                      \
  X(launch_host_function, "cuLaunchHostFunc", CUstream, CUhostFn, void*)                                      \
  X(stream_capture_info, "cuStreamGetCaptureInfo_v3", CUstream, CUstreamCaptureStatus*, cuuint64_t*,          \
    CUgraph*, const CUgraphNode**, const CUgraphEdgeData**, std::size_t*)                                     \
  X(exchange_capture_mode, "cuThreadExchangeStreamCaptureMode", CUstreamCaptureMode*)                         \
  X(event_create, "cuEventCreate", CUevent*, unsigned)                                                        \
  X(event_destroy, "cuEventDestroy_v2", CUevent)                                                              \
  X(event_record, "cuEventRecord", CUevent, CUstream)                                                         \
  X(event_synchronize, "cuEventSynchronize", CUevent)                                                         \
  X(event_query, "cuEventQuery", CUevent)                                                                     \
  X(node_dependencies, "cuGraphNodeGetDependencies_v2", CUgraphNode, CUgraphNode*, CUgraphEdgeData*,          \
    std::size_t*)                                                                                             \
  X(user_object_create, "cuUserObjectCreate", CUuserObject*, void*, CUhostFn, unsigned, unsigned)             \
  X(user_object_release, "cuUserObjectRelease", CUuserObject, unsigned)                                       \
  X(graph_retain_user_object, "cuGraphRetainUserObject", CUgraph, CUuserObject, unsigned, unsigned)           \
  X(pool_create, "cuMemPoolCreate", CUmemoryPool*, const CUmemPoolProps*)                                     \
  X(pool_destroy, "cuMemPoolDestroy", CUmemoryPool)                                                           \
  X(pool_trim, "cuMemPoolTrimTo", CUmemoryPool, std::size_t)                                                  \
  X(pool_attribute, "cuMemPoolGetAttribute", CUmemoryPool, CUmemPool_attribute, void*)                        \
  X(pool_set_attribute, "cuMemPoolSetAttribute", CUmemoryPool, CUmemPool_attribute, void*)                    \
  X(pool_access, "cuMemPoolGetAccess", CUmemAccess_flags*, CUmemoryPool, CUmemLocation*)                      \
  X(pool_set_access, "cuMemPoolSetAccess", CUmemoryPool, const CUmemAccessDesc*, std::size_t)                 \
  X(pool_allocate, "cuMemAllocFromPoolAsync", CUdeviceptr*, std::size_t, CUmemoryPool, CUstream)              \
  X(pool_free, "cuMemFreeAsync", CUdeviceptr, CUstream)                                                       \
  X(copy, "cuMemcpyAsync", CUdeviceptr, CUdeviceptr, std::size_t, CUstream)                                   \
  X(library_load, "cuLibraryLoadData", CUlibrary*, const void*, CUjit_option*, void**, unsigned,              \
    CUlibraryOption*, void**, unsigned)                                                                       \
  X(library_kernel, "cuLibraryGetKernel", CUkernel*, CUlibrary, const char*)                                  \
  X(kernel_function, "cuKernelGetFunction", CUfunction*, CUkernel)                                            \
  X(launch_kernel, "cuLaunchKernel", CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,  \
    unsigned, CUstream, void**, void**)                                                                       \
  X(device_allocate, "cuMemAlloc_v2", CUdeviceptr*, std::size_t)                                              \
  X(managed_allocate, "cuMemAllocManaged", CUdeviceptr*, std::size_t, unsigned)                               \
  X(managed_advise, "cuMemAdvise_v2", CUdeviceptr, std::size_t, CUmem_advise, CUmemLocation)                  \
  X(device_free, "cuMemFree_v2", CUdeviceptr)                                                                 \
  X(host_allocate, "cuMemHostAlloc", void**, std::size_t, unsigned)                                           \
  X(host_free, "cuMemFreeHost", void*)                                                                        \
  X(host_register, "cuMemHostRegister_v2", void*, std::size_t, unsigned)                                      \
  X(host_unregister, "cuMemHostUnregister", void*)                                                            \
  X(enable_peer, "cuCtxEnablePeerAccess", CUcontext, unsigned)                                                \
  X(memory_info, "cuMemGetInfo_v2", std::size_t*, std::size_t*)                                               \
  X(address_reserve, "cuMemAddressReserve", CUdeviceptr*, std::size_t, std::size_t, CUdeviceptr,              \
    unsigned long long)                                                                                       \
  X(address_free, "cuMemAddressFree", CUdeviceptr, std::size_t)                                               \
  X(page_granularity, "cuMemGetAllocationGranularity", std::size_t*, const CUmemAllocationProp*,              \
    CUmemAllocationGranularity_flags)                                                                         \
  X(page_create, "cuMemCreate", CUmemGenericAllocationHandle*, std::size_t, const CUmemAllocationProp*,       \
    unsigned long long)                                                                                       \
  X(page_release, "cuMemRelease", CUmemGenericAllocationHandle)                                               \
  X(page_map, "cuMemMap", CUdeviceptr, std::size_t, std::size_t, CUmemGenericAllocationHandle,                \
    unsigned long long)                                                                                       \
  X(page_unmap, "cuMemUnmap", CUdeviceptr, std::size_t)                                                       \
  X(page_set_access, "cuMemSetAccess", CUdeviceptr, std::size_t, const CUmemAccessDesc*, std::size_t)
// clang-format on

struct driver_api : stream_queries {
#define CUPOOL_DECLARE(name, symbol, ...) entry_point<__VA_ARGS__> name{symbol};
  CUPOOL_ENTRY_POINTS(CUPOOL_DECLARE)
#undef CUPOOL_DECLARE

  /// Finds any symbol of the driver, or gives null.
  void* (*resolve)(const char* symbol) = nullptr;
  /// Lets the GPU get on between two polls.
  void (*pause)() = nullptr;
  /// Steady, and from any origin.
  std::chrono::nanoseconds (*clock)() = nullptr;
  /// The machine's NUMA nodes in the kernel's list format, such as "0-1,4".
  std::string (*online_nodes)() = nullptr;
  /// Asks the kernel to take the pages of a mapping from a node. False if it refuses.
  bool (*prefer_node)(void* base, std::size_t bytes, int node) = nullptr;
  /// Gives a new mapping its pages, on several threads if it is large, and meanwhile runs `pin(context)`.
  void (*populate)(void* base, std::size_t bytes, void (*pin)(void*), void* context) = nullptr;
  /// The host memory that the process can still have.
  std::size_t (*host_room)() = nullptr;
  /// How many threads can run at once.
  unsigned (*cores)() = nullptr;
  /// A copy by the CPU.
  void (*copy_on_host)(std::uintptr_t to, std::uintptr_t from, std::size_t bytes) = nullptr;

  /// Fills in every entry point through `resolve`.
  void bind() {
    bind(stream_is_capturing);
    bind(stream_id);
#define CUPOOL_BIND(name, ...) bind(name);
    CUPOOL_ENTRY_POINTS(CUPOOL_BIND)
#undef CUPOOL_BIND
  }

  template <class... Args>
  void bind(entry_point<Args...>& entry) const {
    entry.function = reinterpret_cast<typename entry_point<Args...>::pointer>(resolve(entry.symbol));
    if (entry.function == nullptr) throw_missing(entry.symbol);
  }
};

#undef CUPOOL_ENTRY_POINTS

struct loaded_driver {
  static constexpr const char* process_wide_name = "driver";

  loaded_driver() noexcept;

  driver_api api;
  std::atomic<bool> ready{false};
  mutex loading;
  void* library = nullptr;
};

CUPOOL_INLINE loaded_driver& the_driver() noexcept { return process_wide<loaded_driver>(); }

/// Valid once `load_driver` has returned, so wherever a pool exists.
CUPOOL_INLINE const driver_api& driver() noexcept { return the_driver().api; }

}  // namespace detail
CUPOOL_END_NAMESPACE
