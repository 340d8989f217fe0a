#pragma once

// Streams that are busy on demand, and checks of data, for the adapters' GPU tests.

#include <cuda_runtime_api.h>

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <cstddef>
#include <cstdint>
#include <cuda/std/chrono>
#include <type_traits>
#include <vector>

#include <cupool/cupool.hpp>

#include "support/require_gpu.hpp"

namespace cupool::test::adapters {
// Each file has its own copy of the kernels, so it needs its own `stream` too. A shared constructor would
// load one file's kernels, and leave the other's first launch to wait for running work.
namespace {

__global__ void spin(const volatile int* stop, int milliseconds) {
  using clock = cuda::std::chrono::system_clock;
  const auto deadline = clock::now() + cuda::std::chrono::milliseconds{milliseconds};
  while (*stop == 0 && clock::now() < deadline) {
  }
}

__global__ void fill(int* data, std::size_t count, int value) {
  for (std::size_t i = threadIdx.x; i < count; i += blockDim.x) data[i] = value;
}

/// A non-blocking stream. Constructing one skips the test if there is no GPU.
class stream {
 public:
  stream() {
    require_gpu();
    REQUIRE_CUDA(cudaStreamCreateWithFlags(&handle_, cudaStreamNonBlocking));
    REQUIRE_CUDA(cudaMallocHost(&stop_, sizeof(int)));
    // The first launch of a kernel can wait for running work, which would hide a race.
    *stop_ = 0;
    spin<<<1, 1, 0, handle_>>>(stop_, 0);
    fill<<<1, 1, 0, handle_>>>(nullptr, 0, 0);
    synchronize();
  }
  stream(const stream&) = delete;
  stream& operator=(const stream&) = delete;
  ~stream() {
    release();
    cudaStreamDestroy(handle_);
    cudaFreeHost(stop_);
  }

  cudaStream_t get() const { return handle_; }
  void synchronize() const { REQUIRE_CUDA(cudaStreamSynchronize(handle_)); }
  bool is_busy() const { return cudaStreamQuery(handle_) == cudaErrorNotReady; }

  /// Queues a write that happens 30 ms from now, long after any work that is not ordered behind it.
  void fill_late(int* data, std::size_t count, int value) const {
    spin<<<1, 1, 0, handle_>>>(stop_, 30);
    fill<<<1, 256, 0, handle_>>>(data, count, value);
  }

  /// Keeps the stream busy until `release`, or for five seconds.
  void hold() const { spin<<<1, 1, 0, handle_>>>(stop_, 5'000); }
  void release() const {
    *static_cast<volatile int*>(stop_) = 1;
    cudaStreamSynchronize(handle_);
    *stop_ = 0;
  }

 private:
  cudaStream_t handle_ = nullptr;
  int* stop_ = nullptr;
};

/// A resource over a pool of its own, which only the resource and its copies keep alive.
template <class Resource = device_memory_resource>
Resource fresh_resource() {
  if constexpr (std::is_same_v<Resource, managed_memory_resource>) {
    if (!managed_memory_pool::is_supported()) SKIP("no managed pools here");
    return Resource{managed_memory_pool{}};
  } else if constexpr (std::is_same_v<Resource, pinned_memory_resource>) {
    return Resource{pinned_memory_pool{}};
  } else {
    return Resource{device_memory_pool{}};
  }
}

/// The values at `data` once all work on the device has ended.
inline std::vector<int> read(const int* data, std::size_t count) {
  std::vector<int> values(count);
  REQUIRE_CUDA(cudaDeviceSynchronize());
  REQUIRE_CUDA(cudaMemcpy(values.data(), data, count * sizeof(int), cudaMemcpyDefault));
  REQUIRE_CUDA(cudaDeviceSynchronize());  // compute-sanitizer does not count the copy as a wait.
  return values;
}

inline std::size_t count_of(int value, const int* data, std::size_t count) {
  const std::vector<int> values = read(data, count);
  return static_cast<std::size_t>(std::count(values.begin(), values.end(), value));
}

}  // namespace
}  // namespace cupool::test::adapters
