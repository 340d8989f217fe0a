// What to replay, on which pool, and what to show.
#pragma once

#include <cstdint>
#include <cupool/detail/base/memory_kind.hpp>
#include <cupool/properties.hpp>
#include <limits>
#include <string>

namespace cupool::replay {

using detail::memory_kind;

struct options {
  std::string trace_path;
  std::string report_path;
  std::uint64_t initial_pool_size = 0;
  std::uint64_t release_threshold = std::numeric_limits<std::uint64_t>::max();
  std::uint64_t max_pool_size = 0;
  std::uint64_t overflow_size = 0;
  int device = 0;
  memory_kind pool = memory_kind::device;
  cupool::backing backing = cupool::backing::automatic;
  bool cache = true;
  bool shareable = false;
  bool simulate = false;
  bool retry_failures = false;
  bool json = false;
  bool quiet = false;
};

}  // namespace cupool::replay
