// Contexts and capture mode: what must surround a driver call so that it works anywhere and disturbs nothing.
#pragma once

#include <cupool/detail/driver/api.hpp>
#include <mutex>
#include <vector>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Without this, a query, a synchronise or a pool call invalidates any global-mode capture in the process.
class relaxed_capture {
 public:
  relaxed_capture() noexcept { driver().exchange_capture_mode(&mode_); }
  relaxed_capture(const relaxed_capture&) = delete;
  relaxed_capture& operator=(const relaxed_capture&) = delete;
  ~relaxed_capture() { driver().exchange_capture_mode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// Makes a context current for a scope. Null changes nothing.
class context_guard {
 public:
  explicit context_guard(CUcontext context) : context_{context} {
    if (context_ != nullptr) driver().context_push.checked(context_);
  }
  context_guard(const context_guard&) = delete;
  context_guard& operator=(const context_guard&) = delete;
  ~context_guard() {
    if (context_ != nullptr) driver().context_pop(&context_);
  }

 private:
  CUcontext context_;
};

/// One life of a context. cudaDeviceReset keeps the handle, but destroys its events and streams.
///
/// A regular context's work has ended when it is destroyed. A green context's runs on, in the primary context
/// that it is part of, so ask `regular_context_of` before drawing conclusions about work.
struct context_ref {
  CUcontext handle = nullptr;
  unsigned long long id = 0;

  static context_ref of(CUcontext handle) {
    context_ref result{handle};
    driver().context_id.checked(handle, &result.id);
    return result;
  }

  /// Success, CUDA_ERROR_CONTEXT_IS_DESTROYED, or an error that leaves the question open.
  ///
  /// Nothing announces the end of a context, so this relies on cuCtxGetId to refuse a destroyed one's handle
  /// or give another id. cuda.h lists that error, but calls any use of such a handle undefined. A GPU test
  /// pins it.
  [[nodiscard]] CUresult status() const noexcept {
    if (handle == nullptr) return CUDA_ERROR_CONTEXT_IS_DESTROYED;
    unsigned long long now = 0;
    const CUresult result = driver().context_id(handle, &now);
    const bool gone = result == CUDA_SUCCESS ? now != id : result == CUDA_ERROR_INVALID_CONTEXT;
    return gone ? CUDA_ERROR_CONTEXT_IS_DESTROYED : result;
  }

  /// For clean-up, which gets no later chance, and so asks twice.
  [[nodiscard]] bool surely_alive() const noexcept {
    const CUresult first = status();
    return (first == CUDA_SUCCESS ? first : status()) == CUDA_SUCCESS;
  }

  [[nodiscard]] bool destroyed() const {
    const CUresult result = status();
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_CONTEXT_IS_DESTROYED) {
      throw_cuda_error(result, driver().context_id.symbol);
    }
    return result != CUDA_SUCCESS;
  }
};

inline bool means_no_context(CUresult result) noexcept {
  return result == CUDA_ERROR_INVALID_CONTEXT || result == CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

/// Null if the thread has no context, or one that was reset.
inline context_ref current_context() {
  context_ref current;
  driver().context_current.checked(&current.handle);
  if (current.handle == nullptr) return {};
  const CUresult result = driver().context_id(current.handle, &current.id);
  if (means_no_context(result)) return {};
  if (result != CUDA_SUCCESS) throw_cuda_error(result, driver().context_id.symbol);
  return current;
}

/// For a green context's stream, the primary context. Its events can be recorded on that stream, and outlive
/// the green context. The call's first version refuses such a stream on a CUDA 12 driver.
inline context_ref regular_context_of(CUstream stream) {
  CUcontext regular = nullptr;
  CUgreenCtx green = nullptr;
  driver().stream_context.checked(stream, &regular, &green);
  return context_ref::of(regular);
}

/// As the runtime would answer: device 0 on a thread that has chosen none.
inline int current_device() {
  CUdevice device = 0;
  const CUresult result = driver().context_device(&device);
  if (means_no_context(result)) return 0;
  if (result != CUDA_SUCCESS) throw_cuda_error(result, driver().context_device.symbol);
  return device;
}

inline int device_count() {
  int count = 0;
  driver().device_count.checked(&count);
  return count;
}

/// The primary contexts that can have work queued. Starts none.
inline std::vector<CUcontext> active_primary_contexts() {
  std::vector<CUcontext> contexts;
  for (int device = device_count(); device-- > 0;) {
    unsigned flags = 0;
    int active = 0;
    driver().primary_state.checked(device, &flags, &active);
    if (active == 0) continue;
    driver().primary_retain.checked(&contexts.emplace_back(), device);
    driver().primary_release(device);
  }
  return contexts;
}

/// A pool's own footing: the primary context of its device, and a stream there that no user work delays.
/// Both are made at first use and again after a device reset, which can block. The context is never released:
/// that could destroy it under the program.
class home_context {
 public:
  explicit home_context(int device) noexcept : device_{device} {}
  home_context(const home_context&) = delete;
  home_context& operator=(const home_context&) = delete;
  ~home_context() {
    if (stream_ != nullptr && context_.surely_alive()) driver().stream_destroy(stream_);
  }

  [[nodiscard]] int device() const noexcept { return device_; }

  CUcontext context() {
    const std::lock_guard lock{mutex_};
    return refresh();
  }

  CUstream service_stream() {
    std::unique_lock lock{mutex_};
    CUcontext context = refresh();
    if (stream_ != nullptr) return stream_;
    lock.unlock();  // Creating a stream can block.
    const context_guard guard{context};
    CUstream made = nullptr;
    driver().stream_create.checked(&made, CU_STREAM_NON_BLOCKING);
    lock.lock();
    if (stream_ == nullptr) return stream_ = made;
    CUstream first = stream_;  // Another thread's.
    lock.unlock();
    driver().stream_destroy(made);
    return first;
  }

 private:
  CUcontext refresh() {
    if (context_.destroyed()) {
      stream_ = nullptr;
      CUcontext handle = nullptr;
      driver().primary_retain.checked(&handle, device_);
      context_ = context_ref::of(handle);
    }
    return context_.handle;
  }

  int device_;
  std::mutex mutex_;
  context_ref context_;
  CUstream stream_ = nullptr;
};

/// Relaxes capture mode, and lends the pool's context to a thread that has none.
class driver_scope {
 public:
  explicit driver_scope(home_context& home)
      : borrowed_{current_context().handle == nullptr}, guard_{borrowed_ ? home.context() : nullptr} {}

  /// If so, a default stream does not mean here what it meant to the caller.
  [[nodiscard]] bool borrowed_context() const noexcept { return borrowed_; }

 private:
  relaxed_capture relaxed_;
  bool borrowed_;
  context_guard guard_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
