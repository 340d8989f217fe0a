// How large a heap's next segment is.
#pragma once

#include <algorithm>

#include "budget.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// A larger block takes the uncached path.
inline std::size_t largest_segment(const cache_settings& settings) noexcept {
  return settings.shareable ? largest_shared_segment : SIZE_MAX;
}

inline std::size_t small_segment_size(const stream_heap& growing, std::size_t least,
                                      std::size_t spaced) noexcept CUPOOL_LOCKED {
  const std::size_t grown = std::max(least, growing.owned_bytes(segment_kind::small) / growth_divisor);
  return std::min({grown, largest_small_segment, spaced * most_blocks_in_segment});
}

/// What a segment for a block of `spaced` bytes would be padded to, if there were no limit.
inline std::size_t roomy_size(cache_state& cache, stream_heap& growing,
                              std::size_t spaced) noexcept CUPOOL_LOCKED {
  const bool is_small = kind_for(spaced) == segment_kind::small;
  if (growing.role == heap_role::lane) {
    if (is_small) return small_segment_size(growing, 0, spaced);
    const heap_lock lock{growing};
    return std::min(
        {spaced / 2 * lane_growth_halves, growing.blocks().idle_bytes(), largest_segment(cache.settings)});
  }
  if (!is_small) return 0;
  const std::size_t most = budget(cache) / segments_in_budget;
  // Another process maps each segment that it is lent a block of, which costs a thousand misses.
  if (cache.settings.shareable) return std::min(most, largest_small_segment);
  return has_surplus(cache) ? 0 : std::min(most, small_segment_size(growing, smallest_segment, spaced));
}

/// For a heap that has no room for `needed`.
inline std::size_t next_segment_size(cache_state& cache, stream_heap& growing,
                                     std::size_t needed) noexcept CUPOOL_LOCKED {
  const std::size_t spaced = round_up(needed, block_spacing);
  const std::size_t size =
      std::min(roomy_size(cache, growing, spaced), cache.store.room() / segments_in_room);
  // If more small blocks of this size follow, they leave no rest.
  const std::size_t step = kind_for(needed) == segment_kind::small ? spaced : block_spacing;
  return size > spaced ? size / step * step : needed;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
