// A whole program, which checks its own results.
#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <random>

#include "provider.hpp"

namespace cupool::programs {

/// What one thread of a program has. It outlasts both runs, as in a server.
struct worker {
  provider& memory;
  cudaStream_t stream;
  cudaStream_t second_stream;
  std::uint64_t* mailbox;  ///< Pinned, for the values that the CPU reads back.
  unsigned seed;           ///< Differs for each thread and run, so that no run repeats another's sizes.
};

/// One thread's part of a run. It throws if a result is wrong.
using job = std::function<void(const worker&)>;

// Each of these makes its inputs and the expected results, which are not measured.

/// Queries that each join up to `most_rows` sales with their customers, and sum them by region.
job hash_join(unsigned most_rows, unsigned queries);
/// Conjugate gradients for `systems` of about `unknowns`, where each vector operation returns a new vector.
job solver(unsigned unknowns, unsigned systems);
/// Breadth-first searches, which allocate each frontier at its exact size.
job graph_search(unsigned vertices, unsigned searches);
/// The CPU fills pinned batches, one stream uploads them, and another works on them and frees them.
job upload_pipeline(unsigned most_bytes, unsigned batches);

enum class calls { runtime_style, stream_ordered };
/// A loop that allocates all its buffers in each pass, as with cudaMalloc and cudaMallocHost.
job malloc_loop(calls style, unsigned passes);

/// Log-uniform.
inline unsigned draw_size(std::mt19937& random, unsigned least, unsigned most) {
  return static_cast<unsigned>(
      std::exp2(std::uniform_real_distribution<double>{std::log2(least), std::log2(most)}(random)));
}

inline void require_result(bool right) {
  if (!right) throw std::runtime_error{"wrong result"};
}

}  // namespace cupool::programs
