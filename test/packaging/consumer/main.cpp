// First, because it fails on CCCL 2.8 and 3.0 unless the target brought its definition.
#include <cuda/memory_resource>

#include "try_allocation.hpp"

#ifdef __CUDACC__
#include <cupool/thrust.hpp>
#endif

static_assert(cuda::has_property<cupool::device_memory_resource, cuda::mr::device_accessible>);

int main() {
  CUPOOL_ASSERT(sizeof(int) == 0);  // Off, since this project has not asked for assertions.
  return try_allocation();
}
