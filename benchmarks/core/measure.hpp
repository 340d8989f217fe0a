// Timing and weighing one fresh allocator on one workload.
#pragma once

#include <map>
#include <patterns/patterns.hpp>

#include "workloads.hpp"

namespace cupool::bench {

struct measurement {
  double seconds_per_pair = 0;  ///< Warm, on each thread.
  std::map<std::string, double> counters;
};

measurement measure(allocator& target, const workload& load, const std::vector<script>& scripts);

/// Synchronises each stream after its turn.
measurement measure_turns(allocator& target, const script& turns);

/// Grows a new allocator by two blocks, and copies one to the other.
measurement measure_copy(allocator& target, std::size_t bytes);

/// Runs it once, with its kernels, until the GPU has caught up.
measurement measure_pattern(allocator& target, const patterns::pattern& pattern);

}  // namespace cupool::bench
