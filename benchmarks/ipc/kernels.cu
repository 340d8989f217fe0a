#include "kernels.hpp"

namespace {

constexpr unsigned threads = 256;
constexpr unsigned blocks = buffer_bytes / sizeof(uint4) / threads;

__device__ bool damaged;

__global__ void produce_kernel(uint4* buffer, unsigned number) {
  const unsigned i = blockIdx.x * threads + threadIdx.x;
  buffer[i] = {number, i, number, i};
}

__global__ void consume_kernel(const uint4* buffer, unsigned number) {
  const unsigned i = blockIdx.x * threads + threadIdx.x;
  const uint4 found = buffer[i];
  if (found.x != number || found.y != i || found.z != number || found.w != i) damaged = true;
}

}  // namespace

void produce(cudaStream_t stream, void* buffer, unsigned number) {
  produce_kernel<<<blocks, threads, 0, stream>>>(static_cast<uint4*>(buffer), number);
}

void consume(cudaStream_t stream, const void* buffer, unsigned number) {
  consume_kernel<<<blocks, threads, 0, stream>>>(static_cast<const uint4*>(buffer), number);
}

bool all_intact() {
  bool found = true;
  return cudaDeviceSynchronize() == cudaSuccess &&
         cudaMemcpyFromSymbol(&found, damaged, sizeof found) == cudaSuccess && !found;
}
