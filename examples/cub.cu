// CUB: temporary storage from a pool, for a two-phase call and, from CCCL 3.1, a single-phase one.

#include <thrust/iterator/counting_iterator.h>
#include <cub/device/device_reduce.cuh>

#include <cstdio>
#include <vector>

#include <cupool/cupool.hpp>

#include "common.hpp"

int main() {
  return example::run([] {
    const cupool::device_memory_resource resource;
    const example::stream stream;
    const thrust::counting_iterator<int> numbers{1};
    std::vector<int, cupool::host_allocator<int>> sums(1);

    cupool::with_temp_storage(stream.get(), resource, [&](void* temp, std::size_t& bytes) {
      return cub::DeviceReduce::Sum(temp, bytes, numbers, &sums[0], 100, stream.get());
    });
    stream.synchronize();
    std::printf("1 + ... + 100 = %d\n", sums[0]);
    if (sums[0] != 5050) return false;

#if CCCL_VERSION >= 3001000
    const cuda::std::execution::env environment{cuda::stream_ref{stream.get()}, resource};
    example::check(cub::DeviceReduce::Sum(numbers, &sums[0], 10, environment));
    stream.synchronize();
    std::printf("1 + ... + 10 = %d\n", sums[0]);
    if (sums[0] != 55) return false;
#endif
    return true;
  });
}
