// What the GPU tests queue on streams. The kernels are in kernels.cu, so that the tests need no nvcc.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace cupool::test {

/// Writes a pattern that depends on `seed` and on the position.
void fill(cudaStream_t stream, void* p, std::size_t bytes, std::uint64_t seed);

/// Sets `*differs` if the memory does not hold that pattern.
void compare(cudaStream_t stream, const void* p, std::size_t bytes, std::uint64_t seed,
             unsigned long long* differs);

/// Runs until `*open` is set, or for 20 s. Keeps overwriting `*target` meanwhile, unless that is null.
void spin(cudaStream_t stream, const volatile unsigned long long* open, void* target = nullptr);

/// Gives the context a sticky error.
void fault(cudaStream_t stream);

/// A kernel's first launch can wait for running work, which would hide a race.
void load_kernels();

}  // namespace cupool::test
