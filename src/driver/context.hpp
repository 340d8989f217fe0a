// Contexts and capture mode: what must surround a driver call so that it works anywhere and disturbs nothing.
#pragma once

#include <vector>

#include "device.hpp"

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
    if (context_ != nullptr) driver().context_push.or_throw(context_);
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
    driver().context_id.or_throw(handle, &result.id);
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

/// Takes a few nanoseconds.
inline bool is_current_context(CUcontext context) noexcept {
  CUcontext current = nullptr;
  return driver().context_current(&current) == CUDA_SUCCESS && current == context;
}

/// Null if the thread has no context, or one that was reset.
inline context_ref current_context() {
  context_ref current;
  driver().context_current.or_throw(&current.handle);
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
  driver().stream_context.or_throw(stream, &regular, &green);
  return context_ref::of(regular);
}

/// The same for a stream that is in a capture. Asking that of the legacy stream would invalidate it.
inline context_ref regular_context_of_capturing(CUstream stream) {
  return stream == CU_STREAM_LEGACY ? current_context() : regular_context_of(stream);
}

/// The primary contexts that can have work queued, of the devices that `wanted` accepts. Starts none.
template <class Wanted>
std::vector<CUcontext> active_primary_contexts(Wanted wanted) CUPOOL_UNLOCKED {
  std::vector<CUcontext> contexts;
  for (int device = device_count(); device-- > 0;) {
    unsigned flags = 0;
    int active = 0;
    driver().primary_state.or_throw(device, &flags, &active);
    if (active == 0 || !wanted(device)) continue;
    driver().primary_retain.or_throw(&contexts.emplace_back(), device);
    driver().primary_release(device);
  }
  return contexts;
}

inline std::vector<CUcontext> active_primary_contexts() CUPOOL_UNLOCKED {
  return active_primary_contexts([](int) { return true; });
}

/// The context is never released: that could destroy it under the program.
inline CUcontext retain_primary_context(int device) CUPOOL_UNLOCKED {
  CUcontext context = nullptr;
  driver().primary_retain.or_throw(&context, device);
  return context;
}

/// Whether the thread's context was destroyed under it.
inline bool current_context_is_destroyed() {
  CUcontext handle = nullptr;
  driver().context_current.or_throw(&handle);
  return handle != nullptr && current_context().handle == nullptr;
}

/// Invalidates any capture that is open in the current context.
inline void synchronize_context() CUPOOL_UNLOCKED { driver().context_synchronize.or_throw(); }

/// Makes `context` current, and keeps the calls inside from breaking anybody's capture.
class context_scope {
 public:
  explicit context_scope(CUcontext context) : guard_{context} {}

 private:
  relaxed_capture relaxed_;
  context_guard guard_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
