// Every difference between toolkits and CCCL releases.
#pragma once

#include <cuda/version>

#define CUPOOL_CCCL_AT_LEAST(major, minor) (CCCL_VERSION >= (major) * 1000000 + (minor) * 1000)

#ifndef LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
// Once CCCL's header has been read without it, it is too late. Unlike #error, a missing file ends the
// compilation.
#if !CUPOOL_CCCL_AT_LEAST(3, 1) && defined(_CUDA_MEMORY_RESOURCE)
#include "cupool: compile with -DLIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE, or include cupool before CCCL"
#endif
#define LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
#endif

#include <cuda/memory_resource>
#include <cupool/detail/base/abi.hpp>
#include <type_traits>

#if CUPOOL_CCCL_AT_LEAST(3, 2)
#include <cuda/stream>
#else
#include <cuda/stream_ref>
#endif

/// For `deallocate(pointer, bytes)`, which is CCCL 2.8's synchronous free, but looks like a forgotten stream.
#define CUPOOL_DETAIL_NEEDS_STREAM                                                                          \
  [[deprecated(                                                                                             \
      "cupool: this free waits for no stream: call deallocate(stream, pointer, bytes), or deallocate_sync " \
      "if the block's work has ended")]]

/// The same with an alignment, which the concepts need before CCCL 3.1.
#if CUPOOL_CCCL_AT_LEAST(3, 1)
#define CUPOOL_DETAIL_NEEDS_STREAM_SINCE_3_1 CUPOOL_DETAIL_NEEDS_STREAM
#else
#define CUPOOL_DETAIL_NEEDS_STREAM_SINCE_3_1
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

template <class Resource>
inline constexpr bool is_synchronous_resource =
#if CUPOOL_CCCL_AT_LEAST(3, 1)
    cuda::mr::synchronous_resource<Resource>;
#else
    cuda::mr::resource<Resource>;
#endif

template <class Resource>
inline constexpr bool is_stream_resource =
#if CUPOOL_CCCL_AT_LEAST(3, 1)
    cuda::mr::resource<Resource>;
#else
    cuda::mr::async_resource<Resource>;
#endif

// Anyone's resource, through the names that this CCCL gives its methods. One that has no stream-ordered
// methods ignores `stream`.

template <class Resource>
void* allocate_with(Resource& resource, [[maybe_unused]] cuda::stream_ref stream, std::size_t bytes,
                    std::size_t alignment) {
#if CUPOOL_CCCL_AT_LEAST(3, 1)
  if constexpr (is_stream_resource<std::remove_const_t<Resource>>)
    return resource.allocate(stream, bytes, alignment);
  else
    return resource.allocate_sync(bytes, alignment);
#else
  if constexpr (is_stream_resource<std::remove_const_t<Resource>>)
    return resource.allocate_async(bytes, alignment, stream);
  else
    return resource.allocate(bytes, alignment);
#endif
}

template <class Resource>
void deallocate_with(Resource& resource, [[maybe_unused]] cuda::stream_ref stream, void* pointer,
                     std::size_t bytes, std::size_t alignment) {
#if CUPOOL_CCCL_AT_LEAST(3, 1)
  if constexpr (is_stream_resource<std::remove_const_t<Resource>>)
    resource.deallocate(stream, pointer, bytes, alignment);
  else
    resource.deallocate_sync(pointer, bytes, alignment);
#else
  if constexpr (is_stream_resource<std::remove_const_t<Resource>>)
    resource.deallocate_async(pointer, bytes, alignment, stream);
  else
    resource.deallocate(pointer, bytes, alignment);
#endif
}

template <class Resource, class Property>
struct with_property {
  friend constexpr void get_property(const Resource&, Property) noexcept {}
};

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
