// A named budget of the traced program, and what went through it.
#pragma once

#include <cstdint>
#include <limits>
#include <string>

namespace cupool::replay {

/// In place of an index into `trace::scopes`.
inline constexpr std::uint32_t no_scope = std::numeric_limits<std::uint32_t>::max();

/// All the scopes that had one path. Every figure includes their descendants.
struct scope {
  std::string name;  ///< Any bytes, as the program gave them: not fit to print.
  std::uint32_t parent = no_scope;
  std::uint32_t allocations = 0;  ///< Counts are as wide as a line's number.
  std::uint32_t failures = 0;
  std::uint32_t unfreed_blocks = 0;
  std::uint64_t unfreed_bytes = 0;
  std::uint64_t live_peak = 0;
};

}  // namespace cupool::replay
