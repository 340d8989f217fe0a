// The two allocators that a trace is replayed through. A null stream means a synchronous call.
#pragma once

#include <cupool/pools.hpp>
#include <map>
#include <string>
#include <vector>

#include "trace_reader.hpp"

namespace cupool::replay {

/// A stream for each of the trace's. One thread replays, so a per-thread default stream is a created one.
class stream_set {
 public:
  explicit stream_set(const trace& trace) : trace_(trace), handles_(trace.streams.size()) {
    for (std::size_t i = 0; i < handles_.size(); ++i) {
      if (trace.streams[i].kind == stream_kind::legacy) {
        handles_[i] = CU_STREAM_LEGACY;
      } else if (trace.streams[i].kind != stream_kind::synchronous) {
        detail::driver().stream_create.checked(&handles_[i], CU_STREAM_NON_BLOCKING);
      }
    }
  }
  stream_set(const stream_set&) = delete;
  stream_set& operator=(const stream_set&) = delete;
  ~stream_set() {
    for (CUstream stream : handles_) {
      if (!detail::is_default_stream(stream)) detail::driver().stream_destroy(stream);
    }
  }

  [[nodiscard]] CUstream of(const event& step) const { return handles_[step.stream]; }

  /// From each handle to its name in the trace.
  [[nodiscard]] std::map<CUstream, std::string> names() const {
    std::map<CUstream, std::string> result;
    for (std::size_t i = 0; i < handles_.size(); ++i) result[handles_[i]] = trace_.streams[i].name;
    return result;
  }

 private:
  const trace& trace_;
  std::vector<CUstream> handles_;
};

/// Makes the calls that the resources of all three kinds of pool forward to.
class cupool_allocator {
 public:
  static constexpr const char* name = "cupool";

  explicit cupool_allocator(const memory_pool_base& pool) : state_(*detail::state_of(pool)) {}

  void* allocate(CUstream stream, std::size_t bytes) {
    return state_.allocate(stream, bytes, default_alignment);
  }
  void free(CUstream stream, void* pointer, std::size_t bytes) { state_.deallocate(stream, pointer, bytes); }

  // Unlike the pool's own methods, these two collect nothing, so that looking does not change the replay.
  [[nodiscard]] pool_statistics statistics() const { return detail::read_statistics(state_); }
  [[nodiscard]] pool_snapshot snapshot() const { return detail::take_snapshot(state_); }

 private:
  detail::pool_state& state_;
};

/// Makes the driver calls behind cudaMallocAsync and cudaFreeAsync, on the driver pool under `pool`.
class driver_allocator {
 public:
  static constexpr const char* name = "cudaMallocAsync";

  explicit driver_allocator(const memory_pool_base& pool)
      : pool_(pool), native_(pool.get()), own_stream_(detail::state_of(pool)->home.service_stream()) {
    pool.set_attribute(attributes::reuse_allow_internal_dependencies, true);  // The driver's default.
  }

  void* allocate(CUstream stream, std::size_t bytes) {
    ++calls_;
    CUdeviceptr block = 0;
    const auto& call = detail::driver().pool_allocate;
    const CUresult result = bytes > detail::largest_request
                                ? CUDA_ERROR_OUT_OF_MEMORY
                                : call(&block, bytes, native_, stream != nullptr ? stream : own_stream_);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) throw out_of_memory{bytes, 0, 0, 0};
    if (result != CUDA_SUCCESS) detail::throw_cuda_error(result, call.symbol);
    if (stream == nullptr) detail::driver().stream_synchronize.checked(own_stream_);
    return reinterpret_cast<void*>(block);
  }

  void free(CUstream stream, void* pointer, std::size_t /*bytes*/) {
    ++calls_;
    detail::driver().pool_free.checked(reinterpret_cast<CUdeviceptr>(pointer),
                                       stream != nullptr ? stream : own_stream_);
  }

  [[nodiscard]] pool_statistics statistics() const {
    pool_statistics result = pool_.statistics();
    result.driver_calls += calls_;
    return result;
  }

 private:
  const memory_pool_base& pool_;
  CUmemoryPool native_;
  CUstream own_stream_;
  std::uint64_t calls_ = 0;
};

}  // namespace cupool::replay
