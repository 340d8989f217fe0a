// Pinned and managed memory for the standard library's containers. These know no stream: work on the GPU that
// uses a container's storage must have ended before the container frees it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cupool/detail/adapters/elements.hpp>
#include <cupool/resources.hpp>
#include <memory_resource>
#include <type_traits>

CUPOOL_BEGIN_NAMESPACE

/// A standard allocator. It follows its storage through assignment and swap.
template <class T, class Resource = pinned_memory_resource>
class host_allocator {
  static_assert(
      cuda::has_property<Resource, cuda::mr::host_accessible>,
      "cupool: host_allocator needs memory that the CPU can reach: use a pinned or managed resource");

 public:
  using value_type = T;
  using propagate_on_container_copy_assignment = std::true_type;
  using propagate_on_container_move_assignment = std::true_type;
  using propagate_on_container_swap = std::true_type;

  host_allocator(const Resource& resource = Resource{}) noexcept : resource_{resource} {}

  template <class U>
  host_allocator(const host_allocator<U, Resource>& other) noexcept : resource_{other.resource()} {}

  /// Exists only to explain the mistake.
  template <class Other, std::enable_if_t<std::is_base_of_v<device_memory_resource, Other>, int> = 0>
  host_allocator(const Other&) {
    static_assert(
        cuda::has_property<Other, cuda::mr::host_accessible>,
        "cupool: host_allocator needs memory that the CPU can reach: use a pinned or managed resource");
  }

  [[nodiscard]] T* allocate(std::size_t count) const {
    return static_cast<T*>(resource_.allocate_sync(detail::bytes_of<T>(count), alignof(T)));
  }
  void deallocate(T* block, std::size_t count) const noexcept {
    resource_.deallocate_sync(block, count * sizeof(T), alignof(T));
  }

  [[nodiscard]] const Resource& resource() const noexcept { return resource_; }

  template <class U>
  bool operator==(const host_allocator<U, Resource>& other) const noexcept {
    return resource_ == other.resource();
  }
  template <class U>
  bool operator!=(const host_allocator<U, Resource>& other) const noexcept {
    return !(*this == other);
  }

 private:
  Resource resource_;
};

/// A `std::pmr::memory_resource`. Containers hold only its address, so it must outlive them.
class pmr_resource final : public std::pmr::memory_resource {
 public:
  pmr_resource() : pmr_resource{pinned_memory_resource{}} {}

  template <class Resource>
  explicit pmr_resource(const Resource& resource) noexcept : resource_{resource} {
    static_assert(
        cuda::has_property<Resource, cuda::mr::host_accessible>,
        "cupool: pmr_resource needs memory that the CPU can reach: use a pinned or managed resource");
  }

 private:
  // The standard forbids a null result, which zero bytes would give.
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    return resource_.allocate_sync(std::max<std::size_t>(bytes, 1), alignment);
  }

  void do_deallocate(void* block, std::size_t bytes, std::size_t alignment) override {
    resource_.deallocate_sync(block, std::max<std::size_t>(bytes, 1), alignment);
  }

  [[nodiscard]] bool do_is_equal(const std::pmr::memory_resource& other) const noexcept override {
#ifdef __cpp_rtti
    const auto* const ours = dynamic_cast<const pmr_resource*>(&other);
    return ours != nullptr && ours->resource_ == resource_;
#else
    return &other == this;
#endif
  }

  detail::sliced_resource resource_;
};

CUPOOL_END_NAMESPACE
