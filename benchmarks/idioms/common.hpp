// What the files of this benchmark share.
#pragma once

#include <benchmark/benchmark.h>
#include <cuda_runtime_api.h>

#include <stdexcept>

namespace cupool::bench {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error{cudaGetErrorString(status)};
}

struct own_stream {
  cudaStream_t handle = nullptr;

  own_stream() { check(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking)); }
  own_stream(const own_stream&) = delete;
  own_stream& operator=(const own_stream&) = delete;
  ~own_stream() { cudaStreamDestroy(handle); }
};

/// Growing buffers, graph groups and the warming of pinned pools.
void add_growth_benchmarks();
void add_limit_benchmarks();
void add_sleep_benchmarks();

}  // namespace cupool::bench
