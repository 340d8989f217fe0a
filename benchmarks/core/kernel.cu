#include "workloads.hpp"

namespace {
__global__ void touch(int* block) { *block = 1; }

__global__ void spin(unsigned microseconds) {
  std::uint64_t start = 0, now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  while (now - start < microseconds * 1000ULL);
}
}  // namespace

void cupool::bench::keep_busy(cudaStream_t stream, unsigned microseconds) {
  spin<<<1, 1, 0, stream>>>(microseconds);
}

void cupool::bench::launch_kernel(void* block, cudaStream_t stream) {
  touch<<<1, 1, 0, stream>>>(static_cast<int*>(block));
}
