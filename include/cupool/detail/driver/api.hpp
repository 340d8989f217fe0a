// The table of driver entry points. cupool calls CUDA through nothing else.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <atomic>
#include <chrono>
#include <cupool/detail/compiler.hpp>
#include <cupool/detail/process.hpp>
#include <cupool/errors.hpp>
#include <fstream>
#include <mutex>
#include <string>
#include <thread>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

[[noreturn]] inline void throw_cuda_error(CUresult result, const char* symbol);

/// One driver function. Symbols are spelled out, because cuda.h renames them in per-thread stream mode.
template <class... Args>
struct entry_point {
  using pointer = CUresult (*)(Args...);

  const char* symbol;
  pointer function = nullptr;

  CUPOOL_INLINE CUresult operator()(Args... args) const noexcept { return function(args...); }

  void checked(Args... args) const {
    if (const CUresult result = function(args...)) throw_cuda_error(result, symbol);
  }
};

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
  X(stream_create, "cuStreamCreate", CUstream*, unsigned)                                                     \
  X(stream_destroy, "cuStreamDestroy_v2", CUstream)                                                           \
  X(stream_id, "cuStreamGetId", CUstream, unsigned long long*)                                                \
  X(stream_context, "cuStreamGetCtx_v2", CUstream, CUcontext*, CUgreenCtx*)                                   \
  X(stream_query, "cuStreamQuery", CUstream)                                                                  \
  X(stream_synchronize, "cuStreamSynchronize", CUstream)                                                      \
  X(stream_wait_event, "cuStreamWaitEvent", CUstream, CUevent, unsigned)                                      \
  X(launch_host_function, "cuLaunchHostFunc", CUstream, CUhostFn, void*)                                      \
  X(stream_is_capturing, "cuStreamIsCapturing", CUstream, CUstreamCaptureStatus*)                             \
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
  X(pool_free, "cuMemFreeAsync", CUdeviceptr, CUstream)
// clang-format on

struct driver_api {
#define CUPOOL_DECLARE(name, symbol, ...) entry_point<__VA_ARGS__> name{symbol};
  CUPOOL_ENTRY_POINTS(CUPOOL_DECLARE)
#undef CUPOOL_DECLARE

  /// Finds any symbol of the driver, or gives null.
  void* (*resolve)(const char* symbol) = nullptr;
  /// Lets the GPU get on between two polls.
  void (*pause)() = nullptr;
  /// The machine's NUMA nodes in the kernel's list format, such as "0-1,4".
  std::string (*online_nodes)() = nullptr;

  /// Fills in every entry point through `resolve`.
  void bind() {
#define CUPOOL_BIND(name, ...) bind(name);
    CUPOOL_ENTRY_POINTS(CUPOOL_BIND)
#undef CUPOOL_BIND
  }

  template <class... Args>
  void bind(entry_point<Args...>& entry) const {
    entry.function = reinterpret_cast<typename entry_point<Args...>::pointer>(resolve(entry.symbol));
    if (entry.function == nullptr) {
      throw cuda_error{cudaErrorInsufficientDriver, std::string{"cupool: the CUDA driver lacks "} +
                                                        entry.symbol +
                                                        ": install one for CUDA 12.9 or later"};
    }
  }
};

#undef CUPOOL_ENTRY_POINTS

struct loaded_driver {
  static constexpr const char* process_wide_name = "driver";

  driver_api api;
  std::atomic<bool> ready{false};
  std::mutex loading;
  void* library = nullptr;
};

CUPOOL_INLINE loaded_driver& the_driver() noexcept { return process_wide<loaded_driver>(); }

/// Valid once `load_driver` has returned, so wherever a pool exists.
CUPOOL_INLINE const driver_api& driver() noexcept { return the_driver().api; }

inline std::string error_name(CUresult result) {
  const char* name = nullptr;
  const bool known = driver().error_name(result, &name) == CUDA_SUCCESS && name != nullptr;
  return known ? name : "error " + std::to_string(result);
}

inline void throw_cuda_error(CUresult result, const char* symbol) {
  const std::string call{symbol};
  throw cuda_error{static_cast<cudaError_t>(result),
                   "cupool: " + call.substr(0, call.find("_v")) + " failed: " + error_name(result)};
}

inline void open_system_driver() {
  if (the_driver().library == nullptr) the_driver().library = dlopen("libcuda.so.1", RTLD_NOW);
  if (the_driver().library == nullptr) {
    throw cuda_error{cudaErrorInsufficientDriver,
                     std::string{"cupool: cannot load the CUDA driver; is one installed? "} + dlerror()};
  }
  driver_api& api = the_driver().api;
  api.resolve = [](const char* symbol) { return dlsym(the_driver().library, symbol); };
  api.pause = [] { std::this_thread::sleep_for(std::chrono::microseconds{50}); };
  api.online_nodes = [] {
    std::string nodes;
    return std::getline(std::ifstream{"/sys/devices/system/node/online"}, nodes) ? nodes : "0";
  };
  api.bind();
}

/// Starts the system's driver, unless it or a replacement has been started. A failure is tried again next
/// time.
inline void load_driver() {
  require_driver_usable();
  if (!the_driver().ready.load(std::memory_order_acquire)) {
    const std::lock_guard lock{the_driver().loading};
    if (!the_driver().ready) {
      open_system_driver();
      driver().init.checked(0);
      the_driver().ready = true;
    }
  }
  watch_exit_and_fork();
}

}  // namespace detail
CUPOOL_END_NAMESPACE
