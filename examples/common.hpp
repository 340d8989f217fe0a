#pragma once

#include <cuda_runtime_api.h>

#include <cstdio>
#include <exception>
#include <stdexcept>

namespace example {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error{cudaGetErrorString(status)};
}

/// A non-blocking stream. Declare it before the memory that is freed on it.
class stream {
 public:
  stream() { check(cudaStreamCreateWithFlags(&handle_, cudaStreamNonBlocking)); }
  stream(const stream&) = delete;
  stream& operator=(const stream&) = delete;
  ~stream() { cudaStreamDestroy(handle_); }

  cudaStream_t get() const { return handle_; }
  void synchronize() const { check(cudaStreamSynchronize(handle_)); }

 private:
  cudaStream_t handle_ = nullptr;
};

/// Runs an example, which returns whether its result was right, and gives the exit status.
inline int run(bool (*example)()) {
  try {
    if (example()) return 0;
    std::fputs("wrong result\n", stderr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
  }
  return 1;
}

}  // namespace example
