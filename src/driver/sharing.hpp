// The driver calls that only sharing needs, and the scope in which it uses a stream.
#pragma once

#include <fcntl.h>

#include <atomic>
#include <cstdint>
#include <cupool/detail/base/descriptor.hpp>

#include "event.hpp"
#include "faults.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

struct sharing_api {
  entry_point<CUuuid*, CUdevice> device_uuid{"cuDeviceGetUuid_v2"};
  entry_point<void*, CUmemoryPool, CUmemAllocationHandleType, unsigned long long> export_pool{
      "cuMemPoolExportToShareableHandle"};
  entry_point<CUmemoryPool*, void*, CUmemAllocationHandleType, unsigned long long> import_pool{
      "cuMemPoolImportFromShareableHandle"};
  entry_point<CUmemPoolPtrExportData*, CUdeviceptr> export_pointer{"cuMemPoolExportPointer"};
  entry_point<CUdeviceptr*, CUmemoryPool, CUmemPoolPtrExportData*> import_pointer{"cuMemPoolImportPointer"};
  entry_point<CUdeviceptr> free{"cuMemFree_v2"};
  entry_point<void*, CUpointer_attribute, CUdeviceptr> pointer_attribute{"cuPointerGetAttribute"};
  entry_point<void*, std::size_t, unsigned> host_register{"cuMemHostRegister_v2"};
  entry_point<void*> host_unregister{"cuMemHostUnregister"};
  entry_point<CUdeviceptr*, void*, unsigned> device_pointer{"cuMemHostGetDevicePointer_v2"};
  entry_point<CUstream, CUdeviceptr, cuuint32_t, unsigned> write_value{"cuStreamWriteValue32_v2"};
  entry_point<CUstream, CUdeviceptr, cuuint32_t, unsigned> wait_value{"cuStreamWaitValue32_v2"};
  entry_point<CUcontext*, CUgreenCtx> context_from_green{"cuCtxFromGreenCtx"};

  /// Where the driver lists the channels that fabric handles need.
  const char* imex_channels = "/dev/nvidia-caps-imex-channels";

  void bind(const driver_api& from) {
    const auto each = [&](auto&... entry) { (from.bind(entry), ...); };
    each(device_uuid, export_pool, import_pool, export_pointer, import_pointer, free, pointer_attribute,
         host_register, host_unregister, device_pointer, write_value, wait_value, context_from_green);
  }
};

struct loaded_sharing {
  static constexpr const char* process_wide_name = "sharing";

  sharing_api api;
  std::atomic<bool> ready{false};
  mutex loading;
};

inline loaded_sharing& the_sharing() noexcept { return process_wide<loaded_sharing>(); }

/// Valid once `load_sharing` has returned.
inline const sharing_api& sharing() noexcept { return the_sharing().api; }

inline void load_sharing() {
  load_driver();
  if (the_sharing().ready.load(std::memory_order_acquire)) return;
  const mutex_lock lock{the_sharing().loading};
  if (!the_sharing().ready) the_sharing().api.bind(driver());
  the_sharing().ready = true;
}

inline CUuuid device_uuid(int device) {
  CUuuid found{};
  sharing().device_uuid.or_throw(&found, device);
  return found;
}

inline const char* imex_channel_folder() noexcept { return sharing().imex_channels; }

/// The driver's descriptor is not close-on-exec.
inline unique_fd export_pool_descriptor(CUmemoryPool pool) {
  int fd = -1;
  const mutex_lock lock{pool_lifecycle_mutex()};
  sharing().export_pool.or_throw(&fd, pool, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  ::fcntl(fd, F_SETFD, FD_CLOEXEC);
  return unique_fd{fd};
}

inline CUmemoryPool import_pool_descriptor(int fd) {
  CUmemoryPool pool = nullptr;
  const mutex_lock lock{pool_lifecycle_mutex()};
  sharing().import_pool.or_throw(&pool, reinterpret_cast<void*>(std::intptr_t{fd}),
                                 CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  return pool;
}

inline CUresult try_export_pool_fabric(CUmemoryPool pool, CUmemFabricHandle& handle) {
  const mutex_lock lock{pool_lifecycle_mutex()};
  return sharing().export_pool(&handle, pool, CU_MEM_HANDLE_TYPE_FABRIC, 0);
}

inline CUresult try_import_pool_fabric(CUmemFabricHandle handle, CUmemoryPool& pool) {
  const mutex_lock lock{pool_lifecycle_mutex()};
  return sharing().import_pool(&pool, &handle, CU_MEM_HANDLE_TYPE_FABRIC, 0);
}

/// Takes no interior pointer, and fails for a pool that has never been exported itself.
inline bool try_export_allocation(CUdeviceptr base, CUmemPoolPtrExportData& data) noexcept {
  return sharing().export_pointer(&data, base) == CUDA_SUCCESS;
}

inline void export_allocation(CUdeviceptr base, CUmemPoolPtrExportData& data) {
  sharing().export_pointer.or_throw(&data, base);
}

inline CUdeviceptr import_allocation(CUmemoryPool pool, CUmemPoolPtrExportData data) {
  CUdeviceptr base = 0;
  sharing().import_pointer.or_throw(&base, pool, &data);
  return base;
}

inline void free_imported(CUdeviceptr base) noexcept { sharing().free(base); }

inline std::size_t allocation_size(CUdeviceptr base) {
  std::size_t size = 0;
  sharing().pointer_attribute.or_throw(&size, CU_POINTER_ATTRIBUTE_RANGE_SIZE, base);
  return size;
}

/// -1 for host memory.
inline int allocation_device(CUdeviceptr base) {
  unsigned type = 0;
  int device = -1;
  sharing().pointer_attribute.or_throw(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, base);
  if (type == CU_MEMORYTYPE_DEVICE)
    sharing().pointer_attribute.or_throw(&device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, base);
  return device;
}

/// Lets every GPU reach the pages, for as long as the current regular context lasts.
inline void register_pages(void* base, std::size_t size) {
  sharing().host_register.or_throw(base, size, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
}

inline void unregister_pages(void* base) { sharing().host_unregister.or_throw(base); }

/// Of a word in registered pages. Asked each time: it depends on the current context, and fails safely after
/// a device reset.
inline CUdeviceptr device_address_of(std::uint32_t* word) {
  CUdeviceptr address = 0;
  sharing().device_pointer.or_throw(&address, word, 0);
  return address;
}

/// Sets the word once the work queued on `stream` has ended and its writes are visible everywhere.
inline void write_word_after(CUstream stream, std::uint32_t* word, std::uint32_t value) {
  sharing().write_value.or_throw(stream, device_address_of(word), value, CU_STREAM_WRITE_VALUE_DEFAULT);
}

/// Holds `stream` up until the word has reached `value`.
inline void wait_for_word(CUstream stream, std::uint32_t* word, std::uint32_t value) {
  sharing().wait_value.or_throw(stream, device_address_of(word), value, CU_STREAM_WAIT_VALUE_GEQ);
}

/// Makes the context of `stream` current. On a thread that has none, a default stream means that of `device`.
/// Refuses a capturing stream: a graph would repeat the hand-over at every launch.
class stream_scope {
 public:
  stream_scope(CUstream stream, int device, const char* action)
      : scope_{is_default_stream(stream) ? default_context(device) : context_of(stream, action)} {
    if (is_default_stream(stream)) refuse_capture(stream, action);
  }

 private:
  static void refuse_capture(CUstream stream, const char* action) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    const CUresult result = driver().stream_is_capturing(stream, &status);
    if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || status != CU_STREAM_CAPTURE_STATUS_NONE) {
      refuse(action, "the stream is being captured into a graph");
    }
    if (result != CUDA_SUCCESS) throw_cuda_error(result, driver().stream_is_capturing.symbol);
  }

  static CUcontext context_of(CUstream stream, const char* action) {
    refuse_capture(stream, action);
    CUcontext context = nullptr;
    CUgreenCtx green = nullptr;
    driver().stream_context.or_throw(stream, &context, &green);
    if (green != nullptr) sharing().context_from_green.or_throw(&context, green);
    return context;
  }

  static CUcontext default_context(int device) {
    CUcontext context = current_context().handle;
    return context != nullptr ? context : retain_primary_context(device);
  }

  context_scope scope_;
};

inline unique_stream stream_after_everything() {
  const unique_event event = event_after_everything();
  unique_stream stream = make_stream();
  make_wait(stream.get(), event.get());
  return stream;
}

/// Whether the work queued in the regular `context` can still complete: it has neither faulted nor been
/// reset.
inline bool is_healthy(const context_ref& context) noexcept try {
  if (context.destroyed()) return false;
  const context_scope scope{context.handle};
  // A query, since making an event would block behind the very backlog that this is asked about.
  return is_capturing(CU_STREAM_LEGACY).has_value();
} catch (...) {
  return false;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
