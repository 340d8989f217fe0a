// All that the loads run on the GPU.
#pragma once

#include "load.hpp"

namespace cupool::loads {

/// Writes `mark` to at most 1,024 words, spread over a block of at least 4 KiB.
void write_marks(cudaStream_t stream, void* block, std::size_t bytes, unsigned mark);
void check_marks(cudaStream_t stream, void* block, std::size_t bytes, unsigned mark);
/// Waits for the device. Throws if `check_marks` has found a wrong word since the last call.
void require_intact_marks();

void keep_busy(cudaStream_t stream, seconds length);
/// Holds the stream up until the pinned word `opened` reaches `step`, or for `patience` if that ends first.
void wait_at_gate(cudaStream_t stream, const volatile unsigned* opened, unsigned step, seconds patience);

}  // namespace cupool::loads
