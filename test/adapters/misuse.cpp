// Each MISUSE must get the message from the compiler that CMakeLists.txt expects.

#include <cupool/host_allocator.hpp>

void misuse([[maybe_unused]] const cupool::device_memory_resource& device) {
#if MISUSE == 1
  cupool::host_allocator<int, cupool::device_memory_resource> allocator;
#elif MISUSE == 2
  cupool::host_allocator<int> allocator{device};
#elif MISUSE == 3
  cupool::pmr_resource upstream{device};
#elif MISUSE == 4
  device.deallocate(device.allocate(cudaStreamPerThread, 1), 1);
#elif MISUSE == 5
  device.pool().deallocate(device.allocate(cudaStreamPerThread, 1), 1);
#endif
}
