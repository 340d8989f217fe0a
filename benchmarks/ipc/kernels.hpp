// The work on each buffer. It is the least that touches every byte, so that the hand-over shows.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

inline constexpr std::size_t buffer_bytes = std::size_t{1} << 20;

void produce(cudaStream_t stream, void* buffer, unsigned number);
void consume(cudaStream_t stream, const void* buffer, unsigned number);

/// Whether every consumed buffer held what was produced for it. Waits for the GPU.
bool all_intact();
