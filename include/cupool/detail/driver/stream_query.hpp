// The questions that a hit asks about a stream. They cost about 20 ns each, and never block.
#pragma once

#include <cstdint>
#include <cupool/detail/driver/table.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Whether the handle means different streams in different threads or contexts.
CUPOOL_INLINE bool is_default_stream(CUstream stream) noexcept {
  return reinterpret_cast<std::uintptr_t>(stream) <= reinterpret_cast<std::uintptr_t>(CU_STREAM_PER_THREAD);
}

/// Ask this before the id: cuStreamGetId invalidates a capture.
CUPOOL_INLINE bool surely_not_capturing(CUstream stream) noexcept {
  CUstreamCaptureStatus status;
  return driver().stream_is_capturing(stream, &status) == CUDA_SUCCESS &&
         status == CU_STREAM_CAPTURE_STATUS_NONE;
}

CUPOOL_INLINE bool try_get_id(CUstream eager, unsigned long long& id) noexcept {
  return driver().stream_id(eager, &id) == CUDA_SUCCESS;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
