// What stands behind the functions of runtime.hpp.
#pragma once

#include <cupool/detail/base/memory_kind.hpp>
#include <cupool/pools.hpp>
#include <optional>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

// Each gives nothing if the call is the runtime's to answer: the machine has no such pool, the stream is
// capturing, or the pointer is not cupool's. A null `stream` means synchronous.

CUPOOL_API std::optional<cudaError_t> drop_in_allocate(void** result, std::size_t bytes, memory_kind kind,
                                                       CUstream stream) noexcept;
CUPOOL_API std::optional<cudaError_t> drop_in_free(void* pointer, CUstream stream) noexcept;

}  // namespace detail
CUPOOL_END_NAMESPACE

#ifndef CUPOOL_COMPILED
#include <cupool/detail/pool/drop_in.ipp>
#endif
