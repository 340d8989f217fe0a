// First, because it fails on CCCL 2.8 and 3.0 unless the target brought its definition.
#include <cuda/memory_resource>

#ifdef __CUDACC__
#include <cupool/thrust.hpp>
static_assert(sizeof(cupool::unique_buffer<int>) != 0, "it brings in the rest");
#endif

#include "try_allocation.hpp"

static_assert(cuda::has_property<cupool::device_memory_resource, cuda::mr::device_accessible>);

int main() {
  CUPOOL_ASSERT(sizeof(int) == 0);  // Off, since this project has not asked for assertions.
  return try_allocation();
}
