// How large a heap's next segment is.
#pragma once

#include <algorithm>
#include <cupool/detail/cache/budget.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// A larger block takes the uncached path.
inline std::size_t largest_segment(const cache_settings& settings) noexcept {
  return settings.shareable ? largest_shared_segment : SIZE_MAX;
}

inline std::size_t small_segment_size(cache_state& cache, const stream_heap& growing, std::size_t spaced) noexcept CUPOOL_LOCKED {
  const bool is_lane = growing.role == heap_role::lane;
  // Another process maps each segment that it is lent a block of, which costs a thousand misses.
  if (cache.settings.shareable && !is_lane) return largest_small_segment;
  if (!is_lane && has_surplus(cache)) return spaced;
  const std::size_t grown = growing.owned_bytes(segment_kind::small) / growth_divisor;
  return std::min({is_lane ? grown : std::max(grown, smallest_segment), largest_small_segment, spaced * most_blocks_in_segment});
}

inline std::size_t large_lane_segment_size(stream_heap& lane, std::size_t needed) noexcept CUPOOL_LOCKED {
  const heap_lock lock{lane};
  return std::min(needed / 4 * lane_growth_quarters, lane.blocks().idle_bytes() / 4 * outgrown_quarters);
}

/// For a heap that has no room for `needed`.
inline std::size_t next_segment_size(cache_state& cache, stream_heap& growing, std::size_t needed) noexcept CUPOOL_LOCKED {
  const bool is_small = kind_for(needed) == segment_kind::small;
  if (!is_small && growing.role != heap_role::lane) return needed;
  const std::size_t spaced = round_up(needed, block_spacing);
  const std::size_t size =
      std::min({is_small ? small_segment_size(cache, growing, spaced) : large_lane_segment_size(growing, needed),
                largest_segment(cache.settings), cache.store.room() / segments_in_room,
                cache.store.threshold / segments_in_threshold});
  // If more blocks of this size follow, they leave no rest.
  const std::size_t step = is_small ? spaced : block_spacing;
  return std::max(needed, size / step * step);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
