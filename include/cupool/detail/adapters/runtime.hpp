// Errors of the CUDA runtime, which only the Thrust and CUB adapters meet.
#pragma once

#include <cuda_runtime_api.h>

#include <cupool/errors.hpp>
#include <string>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline void check_runtime(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  throw cuda_error{status, std::string{"cupool: "} + call + " failed: " + cudaGetErrorName(status)};
}

}  // namespace detail
CUPOOL_END_NAMESPACE
