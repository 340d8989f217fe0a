// RMM's pool and arena over cudaMalloc. Pinned memory comes from its pool over cudaHostAlloc.
#include <optional>
#include <rmm/logger.hpp>
#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pinned_host_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>
#include <type_traits>

#include "provider.hpp"

namespace cupool::programs {
namespace {

using rmm::mr::arena_memory_resource;
using rmm::mr::pool_memory_resource;

/// It starts with `Gibibytes`, more than twice what any program needs, or with nothing. The pool can grow
/// from there, and the arena cannot.
template <class Resource, std::size_t Gibibytes>
class from_rmm final : public provider {
 public:
  explicit from_rmm(needs wanted) {
    if (wanted != needs::device_memory) pinned_.emplace(rmm::mr::pinned_host_memory_resource{}, 0);
  }
  explicit from_rmm(size_limit limit)
      : device_{rmm::mr::cuda_memory_resource{}, initial_bytes, limit.bytes} {}

  void* allocate(cudaStream_t stream, std::size_t bytes) override {
    return device_.allocate(stream, bytes, alignment);
  }
  void deallocate(cudaStream_t stream, void* block, std::size_t bytes) override {
    device_.deallocate(stream, block, bytes, alignment);
  }
  void* allocate_pinned(std::size_t bytes) override { return pinned_->allocate_sync(bytes, alignment); }
  void deallocate_pinned(cudaStream_t stream, void* block, std::size_t bytes) override {
    pinned_->deallocate(stream, block, bytes, alignment);
  }

  std::size_t peak_device_bytes() override {
    if constexpr (std::is_same_v<Resource, pool_memory_resource>) return device_.pool_size();
    return initial_bytes;
  }

 private:
  static constexpr std::size_t alignment = 256;
  static constexpr std::size_t initial_bytes = Gibibytes << 30;

  Resource device_{rmm::mr::cuda_memory_resource{}, initial_bytes};
  std::optional<pool_memory_resource> pinned_;
};

}  // namespace

std::vector<contender> rmm_contenders() {
  rmm::default_logger().set_level(rapids_logger::level_enum::off);  // It would print each refusal.
  return {make_contender_with_limit<from_rmm<pool_memory_resource, 0>>("RMM pool"),
          make_contender<from_rmm<pool_memory_resource, 8>>("RMM pool, presized"),
          make_contender<from_rmm<arena_memory_resource, 8>>("RMM arena")};
}

}  // namespace cupool::programs
