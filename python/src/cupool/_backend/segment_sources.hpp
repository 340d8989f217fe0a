// Where the engine gets fixed segments.
#pragma once

#include <c10/cuda/CUDAException.h>
#include <dlfcn.h>

#include <memory>

#include "conversions.hpp"

namespace cupool::python {

/// A library that pauses memory interposes these two calls, and manages only what passes through them.
class runtime_source final : public segment_source {
 public:
  static bool is_interposed() noexcept {
    Dl_info allocating{}, other{};
    return dladdr(dlsym(RTLD_DEFAULT, "cudaMalloc"), &allocating) != 0 &&
           dladdr(dlsym(RTLD_DEFAULT, "cudaRuntimeGetVersion"), &other) != 0 &&
           allocating.dli_fbase != other.dli_fbase;
  }

  void* allocate(std::size_t bytes) override {
    void* base = nullptr;
    const cudaError_t status = cudaMalloc(&base, bytes);
    if (status != cudaErrorMemoryAllocation) {
      C10_CUDA_CHECK(status);
      return base;
    }
    static_cast<void>(cudaGetLastError());  // The next kernel launch would report it.
    return nullptr;
  }
  void release(void* base) override { C10_CUDA_CHECK(cudaFree(base)); }
};

class users_source final : public segment_source {
 public:
  explicit users_source(std::shared_ptr<theirs::CUDAAllocator> allocator) noexcept
      : allocator_{std::move(allocator)} {}

  void* allocate(std::size_t bytes) override {
    void* const base = allocator_->raw_alloc(bytes);
    if (base == nullptr) static_cast<void>(cudaGetLastError());
    return base;
  }
  void release(void* base) override { allocator_->raw_delete(base); }

 private:
  const std::shared_ptr<theirs::CUDAAllocator> allocator_;
};

}  // namespace cupool::python
