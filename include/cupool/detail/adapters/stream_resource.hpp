// What Thrust's allocators and policies hold.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cupool/resources.hpp>
#include <optional>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// A resource and a stream. Moving one copies it, because a container goes on using an allocator that it has
/// moved from.
template <class Resource>
class stream_resource {
 public:
  stream_resource(const Resource& resource, cudaStream_t stream) : resource_{resource}, stream_{stream} {}

  CUPOOL_DETAIL_ANY_CALLER stream_resource(const stream_resource& other) noexcept
      : resource_{other.resource_}, stream_{other.stream_} {}

  CUPOOL_DETAIL_ANY_CALLER stream_resource& operator=(const stream_resource& other) noexcept {
    resource_ = other.resource_;
    stream_ = other.stream_;
    return *this;
  }

  CUPOOL_DETAIL_ANY_CALLER ~stream_resource() {}

  void* allocate(std::size_t bytes, std::size_t alignment) const {
    return resource_.allocate(cuda::stream_ref{stream_}, bytes, alignment);
  }
  void deallocate(void* block, std::size_t bytes, std::size_t alignment) const noexcept {
    resource_.deallocate(cuda::stream_ref{stream_}, block, bytes, alignment);
  }

  const Resource& resource() const noexcept { return resource_; }
  Resource& resource() noexcept { return resource_; }
  cudaStream_t stream() const noexcept { return stream_; }

 private:
  Resource resource_;
  cudaStream_t stream_;
};

/// Scratch space for Thrust's algorithms. They use it only on the policy's stream, so nothing waits.
template <class Resource>
struct scratch_allocator {
  using value_type = char;

  char* allocate(std::size_t bytes) const {
    return static_cast<char*>(
        source.resource()->allocate(cuda::stream_ref{source.stream()}, bytes, default_alignment));
  }
  void deallocate(char* block, std::size_t bytes) const noexcept {
    source.resource()->deallocate(cuda::stream_ref{source.stream()}, block, bytes, default_alignment);
  }

  stream_resource<std::optional<Resource>> source;
};

/// Thrust copies an allocator three times on its way into a policy, so the resource is put in last.
template <class Policy, class Resource>
auto with_scratch(const Policy& base, cudaStream_t stream, const Resource& resource) {
  auto policy = base(scratch_allocator<Resource>{{std::nullopt, stream}}).on(stream);
  policy.get_allocator().source.resource().emplace(resource);
  return policy;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
