// Every difference between toolkits and CCCL releases.
#pragma once

#ifndef LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
#define LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
#endif

#include <cuda/memory_resource>
#include <cuda/version>
#include <cupool/detail/base/abi.hpp>

#define CUPOOL_CCCL_AT_LEAST(major, minor) (CCCL_VERSION >= (major) * 1000000 + (minor) * 1000)

#if CUPOOL_CCCL_AT_LEAST(3, 2)
#include <cuda/stream>
#else
#include <cuda/stream_ref>
#endif

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Whether `Resource` has the stream-ordered and the synchronous methods, and `Properties`.
template <class Resource, class... Properties>
inline constexpr bool is_resource_with =
#if CUPOOL_CCCL_AT_LEAST(3, 1)
    cuda::mr::resource_with<Resource, Properties...>;
#else
    cuda::mr::async_resource_with<Resource, Properties...>;
#endif

/// What newer CCCL releases ask of a resource besides its methods.
template <class Resource, class... Properties>
struct cccl_queries {
#if CUPOOL_CCCL_AT_LEAST(3, 2)
  using default_queries = cuda::mr::properties_list<Properties...>;
#endif
#if CUPOOL_CCCL_AT_LEAST(3, 1)
  /// Without this CUB silently ignores the resource and calls cudaMallocAsync.
  [[nodiscard]] const Resource& query(cuda::mr::get_memory_resource_t) const noexcept {
    return static_cast<const Resource&>(*this);
  }
#endif
};

}  // namespace detail
CUPOOL_END_NAMESPACE
