#include "workloads.hpp"

namespace {
__global__ void touch(int* block) { *block = 1; }
}  // namespace

void cupool::bench::launch_kernel(void* block, cudaStream_t stream) {
  touch<<<1, 1, 0, stream>>>(static_cast<int*>(block));
}
