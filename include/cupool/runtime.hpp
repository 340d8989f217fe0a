// The CUDA runtime's functions for allocating and freeing, on the default pools. They wait as the runtime's
// do, and pass on what cupool cannot serve or did not allocate.
// Any other address inside a pool gives `cudaErrorInvalidValue`.
//
// Of the whole allocations that are freed, a default pool keeps as much as their live peak plus 64 MiB,
// within its `release_threshold`. Of device memory it keeps at most 1/32 of the GPU's, and none while a GPU
// that could be a peer is in use without `enable_access_from`: only cudaFree knows whether to wait for that
// one. It keeps no managed memory, whose advice would stay. To wait as cudaFree does, each context keeps a
// page of 2 MiB.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cupool/detail/base/compiler.hpp>
#include <cupool/detail/base/memory_kind.hpp>
#include <cupool/detail/hit/null_stream.hpp>
#include <optional>
#include <type_traits>

CUPOOL_BEGIN_NAMESPACE

namespace detail {

// These two give nothing if the call is the runtime's to answer: the machine has no such pool, the stream is
// capturing, or the pointer is not cupool's. A null `stream` means synchronous.
CUPOOL_API std::optional<cudaError_t> drop_in_allocate(void** result, std::size_t bytes, memory_kind kind,
                                                       CUstream stream) noexcept;
CUPOOL_API std::optional<cudaError_t> drop_in_free(void* pointer, CUstream stream) noexcept;

/// Lets cudaGetLastError show a failure, by making a call that the runtime refuses in the same way.
inline cudaError_t as_last_error(cudaError_t status) noexcept {
  void* none = nullptr;
  if (status == cudaErrorMemoryAllocation) static_cast<void>(cudaMalloc(&none, SIZE_MAX / 2));
  if (status == cudaErrorInvalidValue) static_cast<void>(cudaGetDevice(nullptr));
  return status;
}

}  // namespace detail

inline cudaError_t malloc(void** pointer, std::size_t bytes) {
  const auto status = detail::drop_in_allocate(pointer, bytes, detail::memory_kind::device, nullptr);
  return status ? detail::as_last_error(*status) : cudaMalloc(pointer, bytes);
}

inline cudaError_t malloc_host(void** pointer, std::size_t bytes) {
  const auto status = detail::drop_in_allocate(pointer, bytes, detail::memory_kind::pinned, nullptr);
  return status ? detail::as_last_error(*status) : cudaMallocHost(pointer, bytes);
}

/// Any other flag than the default goes to the runtime.
inline cudaError_t malloc_managed(void** pointer, std::size_t bytes, unsigned flags = cudaMemAttachGlobal) {
  const auto status = flags == cudaMemAttachGlobal
                          ? detail::drop_in_allocate(pointer, bytes, detail::memory_kind::managed, nullptr)
                          : std::nullopt;
  return status ? detail::as_last_error(*status) : cudaMallocManaged(pointer, bytes, flags);
}

// The frees take a block of any pool. These two first wait for every device that can reach it.

inline cudaError_t free(void* pointer) {
  const auto status = detail::drop_in_free(pointer, nullptr);
  return status ? detail::as_last_error(*status) : cudaFree(pointer);
}

inline cudaError_t free_host(void* pointer) {
  const auto status = detail::drop_in_free(pointer, nullptr);
  return status ? detail::as_last_error(*status) : cudaFreeHost(pointer);
}

// Each file has its own copy of these, since the null stream's meaning can differ between files.

/// From the default pool of the stream's device. In a capture, the runtime adds a memory node instead.
[[maybe_unused]] static inline cudaError_t malloc_async(void** pointer, std::size_t bytes,
                                                        cudaStream_t stream) {
  const auto status = detail::drop_in_allocate(pointer, bytes, detail::memory_kind::device,
                                               detail::null_stream_here.resolve(stream));
  return status ? detail::as_last_error(*status) : cudaMallocAsync(pointer, bytes, stream);
}

[[maybe_unused]] static inline cudaError_t free_async(void* pointer, cudaStream_t stream) {
  const auto status = detail::drop_in_free(pointer, detail::null_stream_here.resolve(stream));
  return status ? detail::as_last_error(*status) : cudaFreeAsync(pointer, stream);
}

namespace detail {

template <class T>
void** untyped(T** pointer) noexcept {
  return reinterpret_cast<void**>(const_cast<std::remove_cv_t<T>**>(pointer));
}

}  // namespace detail

// For typed pointers, as in the runtime's C++ interface.

template <class T>
cudaError_t malloc(T** pointer, std::size_t bytes) {
  return cupool::malloc(detail::untyped(pointer), bytes);
}

template <class T>
cudaError_t malloc_host(T** pointer, std::size_t bytes) {
  return cupool::malloc_host(detail::untyped(pointer), bytes);
}

template <class T>
cudaError_t malloc_managed(T** pointer, std::size_t bytes, unsigned flags = cudaMemAttachGlobal) {
  return cupool::malloc_managed(detail::untyped(pointer), bytes, flags);
}

template <class T>
static cudaError_t malloc_async(T** pointer, std::size_t bytes, cudaStream_t stream) {
  return cupool::malloc_async(detail::untyped(pointer), bytes, stream);
}

CUPOOL_END_NAMESPACE
