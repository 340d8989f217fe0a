#pragma once

#include <cuda_runtime_api.h>

#include <catch2/catch_test_macros.hpp>

// nvcc 13.0 can loop for ever on the diagnostic push and pop of an assertion in a class's inline method.
#ifdef __NVCC__
#undef CATCH_INTERNAL_START_WARNINGS_SUPPRESSION
#undef CATCH_INTERNAL_STOP_WARNINGS_SUPPRESSION
#define CATCH_INTERNAL_START_WARNINGS_SUPPRESSION
#define CATCH_INTERNAL_STOP_WARNINGS_SUPPRESSION
#endif

namespace cupool::test {

/// Skips the running test case unless there is a GPU. Call it first, or from a fixture's constructor.
inline void require_gpu() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess || count == 0) SKIP("no GPU: " << cudaGetErrorString(status));
}

}  // namespace cupool::test

/// Fails the test case unless a CUDA runtime call succeeds.
#define REQUIRE_CUDA(...) REQUIRE((__VA_ARGS__) == cudaSuccess)
