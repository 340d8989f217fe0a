// Streams and events that end with their scope.
#pragma once

#include "provider.hpp"

namespace cupool::programs {

class owned_stream {
 public:
  owned_stream() { check(cudaStreamCreateWithFlags(&handle_, cudaStreamNonBlocking)); }
  owned_stream(const owned_stream&) = delete;
  owned_stream& operator=(const owned_stream&) = delete;
  ~owned_stream() { cudaStreamDestroy(handle_); }

  operator cudaStream_t() const noexcept { return handle_; }

 private:
  cudaStream_t handle_ = nullptr;
};

class owned_event {
 public:
  owned_event() { check(cudaEventCreateWithFlags(&handle_, cudaEventDisableTiming)); }
  owned_event(const owned_event&) = delete;
  owned_event& operator=(const owned_event&) = delete;
  ~owned_event() { cudaEventDestroy(handle_); }

  operator cudaEvent_t() const noexcept { return handle_; }

 private:
  cudaEvent_t handle_ = nullptr;
};

}  // namespace cupool::programs
