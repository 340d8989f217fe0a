#include <cuda/std/chrono>

#include "workloads.hpp"

namespace {
__global__ void touch(int* block) { *block = 1; }

__global__ void spin(unsigned microseconds) {
  using clock = cuda::std::chrono::system_clock;
  const auto end = clock::now() + cuda::std::chrono::microseconds{microseconds};
  while (clock::now() < end) continue;
}
}  // namespace

void cupool::bench::keep_busy(cudaStream_t stream, unsigned microseconds) {
  spin<<<1, 1, 0, stream>>>(microseconds);
}

void cupool::bench::launch_kernel(void* block, cudaStream_t stream) {
  touch<<<1, 1, 0, stream>>>(static_cast<int*>(block));
}
