#include <benchmarks/programs/kit.cuh>
#include <cuda/std/chrono>

#include "kernels.hpp"

namespace cupool::loads {
namespace {

using gpu_clock = cuda::std::chrono::system_clock;

__device__ unsigned wrong_marks;

/// A block's words whose addresses are multiples of a power of two. So blocks that overlap by more than a
/// 512th of the larger one have marks in common, wherever they start.
struct marked_words {
  marked_words(void* block, std::size_t bytes) {
    constexpr std::size_t most_words = 1024;
    while (stride * most_words < bytes) stride *= 2;
    const auto start = reinterpret_cast<std::uintptr_t>(block);
    first = (start + stride - 1) / stride * stride;
    count = static_cast<unsigned>((start + bytes - sizeof(unsigned) - first) / stride + 1);
  }

  __device__ unsigned& operator[](unsigned index) const {
    return *reinterpret_cast<unsigned*>(first + index * stride);
  }

  std::size_t stride = sizeof(unsigned);
  std::uintptr_t first;
  unsigned count;
};

/// With a null `opened`, only the time ends it.
__global__ void spin(const volatile unsigned* opened, unsigned step, long long nanoseconds) {
  const auto end = gpu_clock::now() + cuda::std::chrono::nanoseconds{nanoseconds};
  while ((opened == nullptr || *opened < step) && gpu_clock::now() < end) continue;
}

long long in_nanoseconds(seconds length) {
  return std::chrono::duration_cast<std::chrono::nanoseconds>(length).count();
}

}  // namespace

void write_marks(cudaStream_t stream, void* block, std::size_t bytes, unsigned mark) {
  const marked_words words{block, bytes};
  programs::launch(stream, words.count, [=] __device__(unsigned i) { words[i] = mark; });
}

void check_marks(cudaStream_t stream, void* block, std::size_t bytes, unsigned mark) {
  const marked_words words{block, bytes};
  programs::launch(stream, words.count, [=] __device__(unsigned i) {
    if (words[i] != mark) atomicAdd(&wrong_marks, 1);
  });
}

void require_intact_marks() {
  check(cudaGetLastError());  // Kernels that were never launched would find nothing wrong.
  check(cudaDeviceSynchronize());
  static unsigned reported = 0;
  unsigned found = 0;
  check(cudaMemcpyFromSymbol(&found, wrong_marks, sizeof found));
  programs::require_result(std::exchange(reported, found) == found);
}

void keep_busy(cudaStream_t stream, seconds length) {
  spin<<<1, 1, 0, stream>>>(nullptr, 0, in_nanoseconds(length));
}

void wait_at_gate(cudaStream_t stream, const volatile unsigned* opened, unsigned step, seconds patience) {
  spin<<<1, 1, 0, stream>>>(opened, step, in_nanoseconds(patience));
}

}  // namespace cupool::loads
