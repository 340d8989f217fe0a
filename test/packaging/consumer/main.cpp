// First, because it fails on CCCL 2.8 and 3.0 unless the target brought its definition.
#include <cuda/memory_resource>

#include <cupool/cupool.hpp>

#include <cstdio>
#include <exception>

#ifdef __CUDACC__
#include <cupool/thrust.hpp>
#endif

static_assert(cuda::has_property<cupool::device_memory_resource, cuda::mr::device_accessible>);

// With a GPU an allocation must work. Without one the program must start, and its first pool must throw.
int main() {
  int count = 0;
  const bool has_gpu = cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
  try {
    const cupool::device_memory_resource resource;
    const cupool::unique_buffer<char> buffer{cudaStreamPerThread, resource, 4096};
    return resource.pool().statistics().live_bytes == 4096 ? 0 : 1;
  } catch (const std::exception& error) {
    std::puts(error.what());
    return has_gpu ? 1 : 0;
  }
}
