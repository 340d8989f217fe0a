// Chooses the few thousand events at which to look at the pool, so that a chart misses no spike.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "trace_reader.hpp"

namespace cupool::replay {

/// Cuts the trace into columns, by event number and by time, and takes from each its first and last event and
/// those with the most and fewest live bytes. The result is sorted.
inline std::vector<std::size_t> events_to_sample(const trace& trace) {
  constexpr std::int64_t columns = 1000;
  std::vector<std::size_t> chosen;
  const std::size_t count = trace.events.size();
  if (count == 0) return chosen;
  const auto choose = [&](auto position) {
    const std::int64_t width = position(count - 1) / columns + 1;
    std::uint64_t live = 0;
    for (std::size_t next = 0; next < count;) {
      const std::size_t first = next;
      const std::int64_t column_end = (position(first) / width + 1) * width;
      std::pair<std::uint64_t, std::size_t> low{~std::uint64_t{0}, first};
      std::pair<std::uint64_t, std::size_t> high{0, first};
      for (; next < count && position(next) < column_end; ++next) {
        const event& step = trace.events[next];
        live = step.is_free ? live - step.bytes : live + step.bytes;
        if (live < low.first) low = {live, next};
        if (live > high.first) high = {live, next};
      }
      chosen.insert(chosen.end(), {first, low.second, high.second, next - 1});
    }
  };
  choose([](std::size_t i) { return static_cast<std::int64_t>(i); });
  if (trace.timed) choose([&](std::size_t i) { return trace.origins[i].microseconds; });
  std::sort(chosen.begin(), chosen.end());
  chosen.erase(std::unique(chosen.begin(), chosen.end()), chosen.end());
  return chosen;
}

}  // namespace cupool::replay
