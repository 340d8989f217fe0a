// Each MISUSE must fail to compile with the message that CMakeLists.txt expects.

#include <cupool/host_allocator.hpp>

void misuse([[maybe_unused]] const cupool::device_memory_resource& device) {
#if MISUSE == 1
  cupool::host_allocator<int, cupool::device_memory_resource> allocator;
#elif MISUSE == 2
  cupool::host_allocator<int> allocator{device};
#elif MISUSE == 3
  cupool::pmr_resource upstream{device};
#endif
}
