// An allocator with raw pointers and streams, for containers that live on the GPU, such as cuCollections'.
#pragma once

#include <cstddef>
#include <cupool/detail/adapters/elements.hpp>
#include <cupool/resources.hpp>
#include <type_traits>

CUPOOL_BEGIN_NAMESPACE

/// Allocates and frees in the order of the stream that a call names, or else of its own, which must then
/// outlive the storage. It waits for nothing, and follows its storage through assignment and swap.
template <class T, class Resource = device_memory_resource>
class device_allocator {
 public:
  using value_type = T;
  using propagate_on_container_copy_assignment = std::true_type;
  using propagate_on_container_move_assignment = std::true_type;
  using propagate_on_container_swap = std::true_type;

  device_allocator(const Resource& resource = Resource{}, cuda::stream_ref stream = cudaStream_t{}) noexcept
      : resource_{resource}, stream_{stream} {}
  explicit device_allocator(cuda::stream_ref stream, const Resource& resource = Resource{}) noexcept
      : device_allocator{resource, stream} {}
  template <class U>
  device_allocator(const device_allocator<U, Resource>& other) noexcept
      : device_allocator{other.resource(), other.stream()} {}

  [[nodiscard]] T* allocate(std::size_t count) const { return allocate(count, stream_); }
  [[nodiscard]] T* allocate(std::size_t count, cuda::stream_ref stream) const {
    return static_cast<T*>(resource_.allocate(stream, detail::bytes_of<T>(count), alignof(T)));
  }

  void deallocate(T* block, std::size_t count) const noexcept { deallocate(block, count, stream_); }
  void deallocate(T* block, std::size_t count, cuda::stream_ref stream) const noexcept {
    resource_.deallocate(stream, block, count * sizeof(T), alignof(T));
  }

  [[nodiscard]] const Resource& resource() const noexcept { return resource_; }
  [[nodiscard]] cuda::stream_ref stream() const noexcept { return stream_; }

  template <class U>
  bool operator==(const device_allocator<U, Resource>& other) const noexcept {
    return resource_ == other.resource();
  }
  template <class U>
  bool operator!=(const device_allocator<U, Resource>& other) const noexcept {
    return !(*this == other);
  }

 private:
  Resource resource_;
  cuda::stream_ref stream_;
};

CUPOOL_END_NAMESPACE
