// The workloads, as lists of allocations and frees that every contender gets alike.
#pragma once

#include <functional>

#include "contender.hpp"

namespace cupool::bench {

/// `loop` can be repeated after `prologue`. It leaves the same blocks live as it found.
struct script {
  std::vector<event> prologue;
  std::vector<event> loop;
  std::size_t slots = 1;
  std::size_t streams = 1;
  bool on_default_stream = false;
};

struct workload {
  std::string name;
  /// Gives each thread its own script.
  std::function<script(unsigned thread)> write;
  memory kind = memory::device;
  unsigned threads = 1;
  bool crossing = false;
  bool launches = false;
  /// Timed in whole passes, and measured for memory and latency too.
  bool is_trace = false;
  bool measures_memory = false;
  bool with_peers = true;
};

/// With one workload for each trace file in `trace_folder`.
std::vector<workload> all_workloads(const std::string& trace_folder);

/// Four streams in turn each use 4 GiB and free it. Each quarter of the loop is one turn.
script streams_in_turn();

void launch_kernel(void* block, cudaStream_t stream);
void keep_busy(cudaStream_t stream, unsigned microseconds);

}  // namespace cupool::bench
