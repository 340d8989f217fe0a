#pragma once

#include <cstdio>
#include <cupool/cupool.hpp>
#include <exception>

/// Zero is success. With a GPU an allocation must work. Without one the program must start, and its first
/// pool must throw.
inline int try_allocation() {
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
