// How large a heap's next segment is.
//
// Medium blocks share segments, so that a cached one can serve other sizes. While the gaps between live
// blocks are far beyond the budget, a new segment has room for just one block, since one live block keeps all
// of it from the source.
#pragma once

#include <algorithm>
#include "attempt.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// A larger block takes the uncached path.
inline std::size_t largest_segment(const cache_settings& settings) noexcept {
  return settings.shareable ? largest_shared_segment : SIZE_MAX;
}

/// For a small or a medium segment.
inline std::size_t grown_size(const stream_heap& growing, segment_kind kind, std::size_t least,
                              std::size_t spaced) noexcept CUPOOL_LOCKED {
  const std::size_t largest = kind == segment_kind::small ? largest_small_segment : driver_chunk;
  return std::min({std::max(least, growing.owned_bytes(kind) / growth_divisor), largest,
                   spaced * most_blocks_in_segment});
}

/// What a segment for a block of `spaced` bytes would be padded to, if there were no limit.
inline std::size_t roomy_size(const attempt& current, std::size_t spaced) noexcept CUPOOL_LOCKED {
  cache_core& cache = current.cache;
  stream_heap& growing = current.own_heap();
  const segment_kind kind = current.kind();
  if (current.in_capture()) {
    if (kind == segment_kind::small) return grown_size(growing, kind, 0, spaced);
    const heap_lock lock{growing};
    return std::min(
        {spaced / 2 * lane_growth_halves, growing.blocks().idle_bytes(), largest_segment(cache.settings)});
  }
  // A live medium block can keep a whole chunk, so only the first budget of medium segments is padded.
  const bool is_shared = kind == segment_kind::small ||
                         (kind == segment_kind::medium && cache.store.medium_bytes() < budget(cache));
  if (!is_shared) return 0;
  // A larger one would go back whenever it became idle.
  const std::size_t most = budget(cache) / 2;
  // Another process maps each segment that it is lent a block of, which costs a thousand misses.
  if (cache.settings.shareable) return std::min(most, largest_small_segment);
  return has_surplus(cache) ? 0 : std::min(most, grown_size(growing, kind, smallest_segment, spaced));
}

/// For a request that its heap has no room for.
inline std::size_t next_segment_size(const attempt& current) noexcept CUPOOL_LOCKED {
  const std::size_t needed = current.wanted.padded(), spaced = round_up(needed, block_spacing);
  const std::size_t size =
      std::min(roomy_size(current, spaced), current.cache.store.room() / segments_in_room);
  // If more blocks of this size follow, they leave no rest.
  const std::size_t step = current.kind() == segment_kind::large ? block_spacing : spaced;
  return size > spaced ? size / step * step : needed;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
