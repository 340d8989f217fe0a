// libcu++: a unique_buffer seen as an mdspan and a span and, from CCCL 3.2, a cuda::buffer.

#include <cuda/std/mdspan>
#include <cuda/std/span>
#include <cuda/version>
#if CCCL_VERSION >= 3002000
#include <cuda/buffer>
#endif

#include <cstdio>

#include <cupool/cupool.hpp>

#include "common.hpp"

using matrix = cuda::std::mdspan<int, cuda::std::dextents<std::size_t, 2>>;

__global__ void multiplication_table(matrix table) {
  table(blockIdx.x, threadIdx.x) = static_cast<int>((blockIdx.x + 1) * (threadIdx.x + 1));
}

__global__ void add_all(cuda::std::span<const int> values, int* sum) {
  for (const int value : values) *sum += value;
}

int main() {
  return example::run([] {
    const cupool::device_memory_resource device;
    const cupool::pinned_memory_resource pinned;
    const example::stream stream;

    cupool::unique_buffer<int> table{stream.get(), device, 100};
    multiplication_table<<<10, 10, 0, stream.get()>>>(table.mdspan(10, 10));

#if CCCL_VERSION >= 3002000
    auto sum = cuda::make_buffer<int>(stream.get(), pinned, {0});
#else
    cupool::unique_buffer<int> sum{stream.get(), pinned, 1};
    example::check(cudaMemsetAsync(sum.data(), 0, sizeof(int), stream.get()));
#endif
    add_all<<<1, 1, 0, stream.get()>>>(table, sum.data());

    stream.synchronize();
    std::printf("the multiplication table adds up to %d\n", *sum.data());
    return *sum.data() == 55 * 55;
  });
}
