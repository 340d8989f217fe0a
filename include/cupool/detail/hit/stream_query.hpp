// The questions that a hit asks about a stream. They cost about 20 ns each, and never block.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cupool/detail/base/process.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

[[noreturn]] CUPOOL_API void throw_cuda_error(CUresult result, const char* symbol);

/// One driver function. Symbols are spelled out, because cuda.h renames them in per-thread stream mode.
template <class... Args>
struct entry_point {
  using pointer = CUresult (*)(Args...);

  const char* symbol;
  pointer function = nullptr;

  CUPOOL_INLINE CUresult operator()(Args... args) const noexcept { return function(args...); }

  void or_throw(Args... args) const {
    if (const CUresult result = function(args...)) throw_cuda_error(result, symbol);
  }
};

/// The start of the driver's table.
struct stream_queries {
  entry_point<CUstream, CUstreamCaptureStatus*> stream_is_capturing{"cuStreamIsCapturing"};
  entry_point<CUstream, unsigned long long*> stream_id{"cuStreamGetId"};
};

/// Whether the handle means different streams in different threads or contexts.
CUPOOL_INLINE bool is_default_stream(CUstream stream) noexcept {
  return reinterpret_cast<std::uintptr_t>(stream) <= reinterpret_cast<std::uintptr_t>(CU_STREAM_PER_THREAD);
}

/// Ask this before the id: cuStreamGetId invalidates a capture.
CUPOOL_INLINE bool surely_not_capturing(CUstream stream) noexcept {
  CUstreamCaptureStatus status;
  return process().streams->stream_is_capturing(stream, &status) == CUDA_SUCCESS &&
         status == CU_STREAM_CAPTURE_STATUS_NONE;
}

CUPOOL_INLINE bool try_get_id(CUstream eager, unsigned long long& id) noexcept {
  return process().streams->stream_id(eager, &id) == CUDA_SUCCESS;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
