// The driver calls that only sharing needs, and the scope in which it uses a stream.
#pragma once

#include <atomic>
#include <cupool/detail/driver/native_pool.hpp>
#include <cupool/detail/driver/stream.hpp>
#include <memory>
#include <mutex>

CUPOOL_BEGIN_NAMESPACE
namespace ipc::detail {

using namespace cupool::detail;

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
  entry_point<CUcontext, CUevent> context_record_event{"cuCtxRecordEvent"};

  /// Where the driver lists the channels that fabric handles need.
  const char* imex_channels = "/dev/nvidia-caps-imex-channels";

  void bind(const driver_api& from) {
    const auto each = [&](auto&... entry) { (from.bind(entry), ...); };
    each(device_uuid, export_pool, import_pool, export_pointer, import_pointer, free, pointer_attribute,
         host_register, host_unregister, device_pointer, write_value, wait_value, context_from_green,
         context_record_event);
  }
};

struct loaded_sharing {
  static constexpr const char* process_wide_name = "sharing";

  sharing_api api;
  std::atomic<bool> ready{false};
  std::mutex loading;
};

inline loaded_sharing& the_sharing() noexcept { return process_wide<loaded_sharing>(); }

/// Valid once `load_sharing` has returned.
inline const sharing_api& sharing() noexcept { return the_sharing().api; }

inline void load_sharing() {
  load_driver();
  if (the_sharing().ready.load(std::memory_order_acquire)) return;
  const std::lock_guard lock{the_sharing().loading};
  if (!the_sharing().ready) the_sharing().api.bind(driver());
  the_sharing().ready = true;
}

/// Makes `context` current, and keeps the calls inside from breaking anybody's capture.
class context_scope {
 public:
  explicit context_scope(CUcontext context) : guard_{context} {}

 private:
  relaxed_capture relaxed_;
  context_guard guard_;
};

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
    driver().stream_context.checked(stream, &context, &green);
    if (green != nullptr) sharing().context_from_green.checked(&context, green);
    return context;
  }

  /// A retained context is never released: that could destroy it under the program.
  static CUcontext default_context(int device) {
    CUcontext context = current_context().handle;
    if (context == nullptr) driver().primary_retain.checked(&context, device);
    return context;
  }

  context_scope scope_;
};

/// A stream that waits for all work in the current context, which must be a regular one. That includes the
/// work of its destroyed green contexts, which no other stream can follow. Fails if the context has an open
/// capture, and invalidates that.
class stream_after_everything {
 public:
  stream_after_everything() {
    const unique_event event = make_event();
    sharing().context_record_event.checked(current_context().handle, event.get());
    CUstream stream = nullptr;
    driver().stream_create.checked(&stream, CU_STREAM_NON_BLOCKING);
    stream_.reset(stream);
    driver().stream_wait_event.checked(stream, event.get(), 0);
  }

  [[nodiscard]] CUstream get() const noexcept { return stream_.get(); }

 private:
  std::unique_ptr<CUstream_st, void (*)(CUstream)> stream_{nullptr,
                                                           [](CUstream s) { driver().stream_destroy(s); }};
};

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

}  // namespace ipc::detail
CUPOOL_END_NAMESPACE
