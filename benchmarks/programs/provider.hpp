// How an allocator serves the programs.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace cupool::programs {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error{cudaGetErrorString(status)};
}

class provider {
 public:
  virtual ~provider() = default;

  /// Throws `std::bad_alloc` if the allocator refuses.
  virtual void* allocate(cudaStream_t stream, std::size_t bytes) = 0;
  virtual void deallocate(cudaStream_t stream, void* block, std::size_t bytes) = 0;
  /// The CPU may write to it at once.
  virtual void* allocate_pinned(std::size_t bytes) = 0;
  virtual void deallocate_pinned(cudaStream_t stream, void* block, std::size_t bytes) = 0;

  // What stands in for cudaMalloc, cudaMallocHost and their frees, which wait for the whole device.

  virtual void* malloc(std::size_t bytes) { return allocate(nullptr, bytes); }
  virtual void* malloc_host(std::size_t bytes) { return allocate_pinned(bytes); }
  virtual void free(void* block, std::size_t bytes) {
    check(cudaDeviceSynchronize());
    deallocate(nullptr, block, bytes);
  }
  virtual void free_host(void* block, std::size_t bytes) {
    check(cudaDeviceSynchronize());
    deallocate_pinned(nullptr, block, bytes);
  }

  /// The most that it has taken from the GPU, whether in use or not.
  [[nodiscard]] virtual std::size_t peak_device_bytes() = 0;
  /// How often cupool has gone to the driver for device memory.
  [[nodiscard]] virtual std::size_t driver_calls() { return 0; }
};

enum class needs { device_memory, pinned_too, runtime_calls };

struct size_limit {
  std::size_t bytes;
};

struct contender {
  std::string name;
  std::unique_ptr<provider> (*make)(needs);
  /// For device memory only. Null if the allocator takes no limit.
  std::unique_ptr<provider> (*make_limited)(size_limit) = nullptr;
};

template <class Provider>
contender make_contender(std::string name) {
  return {std::move(name),
          [](needs wanted) -> std::unique_ptr<provider> { return std::make_unique<Provider>(wanted); }};
}

template <class Provider>
contender make_contender_with_limit(std::string name) {
  contender made = make_contender<Provider>(std::move(name));
  made.make_limited = [](size_limit limit) -> std::unique_ptr<provider> {
    return std::make_unique<Provider>(limit);
  };
  return made;
}

/// cupool on each backing, the runtime's allocators, the floor, and RMM's if the build has it.
std::vector<contender> all_contenders();
__attribute__((visibility("default"))) std::vector<contender> rmm_contenders();

}  // namespace cupool::programs
