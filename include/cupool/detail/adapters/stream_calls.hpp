// What buffers ask of streams, whatever resource their memory comes from. No handle here is null. On a thread
// with no context, a default stream is that of `device`.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cupool/detail/base/abi.hpp>
#include <cupool/detail/base/compiler.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Makes `later` wait for the work now queued on `earlier`.
CUPOOL_API void order_streams(CUstream earlier, CUstream later, int device);

CUPOOL_API void copy_in_order(CUstream stream, void* to, const void* from, std::size_t bytes, int device);

/// Throws `std::invalid_argument` if it captures, and leaves that capture intact.
CUPOOL_API void require_eager(CUstream stream, const char* action, int device);

CUPOOL_API void wait_for_stream(CUstream stream, int device);

}  // namespace detail
CUPOOL_END_NAMESPACE
