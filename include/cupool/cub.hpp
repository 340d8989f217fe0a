// Temporary storage for CUB's two-phase calls. Single-phase calls take a resource in their environment.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cupool/detail/adapters/runtime.hpp>
#include <cupool/resources.hpp>
#include <cupool/unique_buffer.hpp>

CUPOOL_BEGIN_NAMESPACE

/// Runs `cudaError_t call(void* temp, std::size_t& bytes)` twice: with null, to learn the size, and then with
/// scratch space that is freed in the order of `stream`. Does not synchronise.
/// `call` must queue its work on `stream`. If it returns an error, this throws `cuda_error`.
/// `resource` is whatever a `unique_buffer` takes.
template <class Resource, class Call>
void with_temp_storage(cuda::stream_ref stream, Resource&& resource, Call&& call,
                       detail::null_stream meaning = detail::null_stream_here) {
  std::size_t bytes = 0;
  detail::check_runtime(call(static_cast<void*>(nullptr), bytes), "the size query of with_temp_storage");
  // Never null, which CUB would take for a second size query.
  unique_buffer<std::byte> temp{stream, resource, std::max<std::size_t>(bytes, 1), meaning};
  detail::check_runtime(call(static_cast<void*>(temp.data()), bytes), "the algorithm of with_temp_storage");
}

CUPOOL_END_NAMESPACE
