// Runs a trace through cupool and through the driver's own pool.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "options.hpp"
#include "progress.hpp"
#include "trace_reader.hpp"

namespace cupool::replay {

struct measurement {
  std::string allocator;
  std::size_t events = 0;  ///< Those replayed. If it ran out of memory, also the event that did.
  bool fitted = true;
  double seconds = 0;                  ///< On a new pool, so with its growth.
  std::optional<double> warm_seconds;  ///< A second pass on the same pool. Not taken in simulation.
  std::uint64_t live_peak = 0;
  std::uint64_t reserved_peak = 0;
  std::uint64_t driver_calls = 0;
  std::uint64_t host_peak = 0;  ///< Of the live bytes.
  std::size_t overflowed = 0;   ///< The allocations that got host memory.
};

/// cupool's pool just after `event`.
struct sample {
  std::size_t event;
  std::uint64_t live;
  std::uint64_t cached;
  std::uint64_t reserved;
};

struct mapped_block {
  std::uint64_t bytes;
  std::optional<std::size_t> event;  ///< The allocation, for a live block.
  bool waiting;                      ///< Freed, but not yet reusable.
};

struct mapped_segment {
  std::uint64_t bytes;
  std::string stream;
  std::vector<mapped_block> blocks;
};

/// cupool's pool at the live peak or, if it ran out of memory, then.
struct memory_map {
  sample state{};
  std::vector<mapped_segment> segments;
};

struct outcome {
  std::string gpu;  ///< Empty in simulation.
  backing backing_in_effect = backing::automatic;
  measurement cupool;
  measurement baseline;
  std::vector<sample> samples;  ///< Only for a report, as is `map`.
  memory_map map;
};

outcome run(const trace& trace, const options& options, progress& progress);

}  // namespace cupool::replay
