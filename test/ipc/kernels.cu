#include "kernels.hpp"

namespace cupool::test {
namespace {

using word = unsigned long long;

constexpr unsigned blocks = 256;
constexpr unsigned threads = 256;

__device__ word pattern(std::size_t index, word seed) { return index * 0x9e3779b97f4a7c15 + seed; }

__device__ word now_ns() {
  word time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__global__ void fill_kernel(word* p, std::size_t count, word seed) {
  for (std::size_t i = blockIdx.x * threads + threadIdx.x; i < count; i += blocks * threads)
    p[i] = pattern(i, seed);
}

__global__ void compare_kernel(const word* p, std::size_t count, word seed, word* differs) {
  for (std::size_t i = blockIdx.x * threads + threadIdx.x; i < count; i += blocks * threads) {
    if (p[i] != pattern(i, seed)) *differs = 1;
  }
}

__global__ void spin_kernel(const volatile word* open, volatile word* target) {
  for (const word end = now_ns() + 20'000'000'000; *open == 0 && now_ns() < end;) {
    if (target) *target = now_ns();
  }
}

__global__ void fault_kernel() { __trap(); }

}  // namespace

void fill(cudaStream_t stream, void* p, std::size_t bytes, std::uint64_t seed) {
  fill_kernel<<<blocks, threads, 0, stream>>>(static_cast<word*>(p), bytes / sizeof(word), seed);
}

void compare(cudaStream_t stream, const void* p, std::size_t bytes, std::uint64_t seed, word* differs) {
  compare_kernel<<<blocks, threads, 0, stream>>>(static_cast<const word*>(p), bytes / sizeof(word), seed,
                                                 differs);
}

void spin(cudaStream_t stream, const volatile word* open, void* target) {
  spin_kernel<<<1, 1, 0, stream>>>(open, static_cast<word*>(target));
}

void fault(cudaStream_t stream) { fault_kernel<<<1, 1, 0, stream>>>(); }

void load_kernels() {
  cudaFuncAttributes attributes{};
  cudaFuncGetAttributes(&attributes, fill_kernel);
  cudaFuncGetAttributes(&attributes, compare_kernel);
  cudaFuncGetAttributes(&attributes, spin_kernel);
  cudaFuncGetAttributes(&attributes, fault_kernel);
}

}  // namespace cupool::test
