// cupool inside RMM. Needs RMM's headers and library, and the CCCL that they come with.
#pragma once

#include <cstddef>
#include <cupool/cupool.hpp>
#include <rmm/error.hpp>
#include <stdexcept>

CUPOOL_BEGIN_NAMESPACE

namespace detail {

template <class Adapter, bool OnlyOnDevice>
struct properties_like : with_property<Adapter, cuda::mr::device_accessible>,
                         with_property<Adapter, cuda::mr::host_accessible>,
                         cccl_queries<Adapter, cuda::mr::device_accessible, cuda::mr::host_accessible> {};

template <class Adapter>
struct properties_like<Adapter, true> : with_property<Adapter, cuda::mr::device_accessible>,
                                        cccl_queries<Adapter, cuda::mr::device_accessible> {};

}  // namespace detail

/// One of the three resources, or a scope, which throws what RMM's adaptors and users catch:
/// `rmm::out_of_memory` on exhaustion, `rmm::bad_alloc` for a failure of CUDA, and `rmm::logic_error` for a
/// bad alignment.
template <class Resource = device_memory_resource>
class rmm_resource : public detail::properties_like<rmm_resource<Resource>,
                                                    std::is_base_of_v<device_memory_resource, Resource>> {
 public:
  explicit rmm_resource(const Resource& resource = Resource{}) noexcept : resource_{resource} {}

  [[nodiscard]] void* allocate(cuda::stream_ref stream, std::size_t bytes,
                               std::size_t alignment = default_alignment) const {
    return translating([&] { return resource_.allocate(stream, bytes, alignment); });
  }
  void deallocate(cuda::stream_ref stream, void* pointer, std::size_t bytes,
                  std::size_t alignment = default_alignment) const noexcept {
    resource_.deallocate(stream, pointer, bytes, alignment);
  }
  [[nodiscard]] void* allocate_sync(std::size_t bytes, std::size_t alignment = default_alignment) const {
    return translating([&] { return resource_.allocate_sync(bytes, alignment); });
  }
  /// As in RMM's stream-ordered resources, reuse follows the work on the default stream.
  void deallocate_sync(void* pointer, std::size_t bytes,
                       std::size_t alignment = default_alignment) const noexcept {
    resource_.deallocate(cuda::stream_ref{cudaStream_t{}}, pointer, bytes, alignment);
  }

  [[nodiscard]] const Resource& resource() const noexcept { return resource_; }

  bool operator==(const rmm_resource& other) const noexcept { return resource_ == other.resource_; }
  bool operator!=(const rmm_resource& other) const noexcept { return !(*this == other); }

 private:
  template <class Call>
  static void* translating(Call call) try {
    return call();
  } catch (const out_of_memory& error) {
    throw rmm::out_of_memory{error.what()};
  } catch (const cuda_error& error) {
    if (error.code() == cudaErrorMemoryAllocation) throw rmm::out_of_memory{error.what()};
    throw rmm::bad_alloc{error.what()};
  } catch (const std::invalid_argument& error) {
    throw rmm::logic_error{error.what()};
  }

  Resource resource_;
};

rmm_resource(const device_memory_pool&) -> rmm_resource<device_memory_resource>;
rmm_resource(const pinned_memory_pool&) -> rmm_resource<pinned_memory_resource>;
rmm_resource(const managed_memory_pool&) -> rmm_resource<managed_memory_resource>;
template <class Resource>
rmm_resource(const scoped_resource<Resource>&) -> rmm_resource<Resource>;

static_assert(detail::is_resource_with<rmm_resource<>, cuda::mr::device_accessible>);

CUPOOL_END_NAMESPACE
