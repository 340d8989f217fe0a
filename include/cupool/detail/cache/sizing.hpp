// How large a heap's next segment and its allowance are.
#pragma once

#include <algorithm>
#include <cupool/detail/cache/state.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// A larger block takes the uncached path.
inline std::size_t largest_segment(const cache_settings& settings) noexcept {
  return settings.shareable ? largest_shared_segment : SIZE_MAX;
}

/// For a heap that has no room for `needed`.
inline std::size_t next_segment_size(const cache_state& cache, const stream_heap& growing,
                                     std::size_t needed) noexcept CUPOOL_LOCKED {
  const segment_kind kind = kind_for(needed);
  std::size_t size = round_up(std::max(needed, growing.owned_bytes(kind) / growth_divisor), segment_step);
  if (cache.settings.pinned && kind == segment_kind::large)
    size = std::min(size, needed + needed / pinned_padding_divisor);
  size = std::min({size, largest_segment(cache.settings), cache.settings.capacity / segments_in_capacity,
                   cache.store.threshold / segments_in_threshold});
  return std::max(needed, size / granule * granule);
}

/// Counts a fenced free of the heap's own block towards its first allowance, or doubles the one that it has.
inline void earn_allowance(cache_state& cache, stream_heap& item) noexcept CUPOOL_LOCKED {
  heap_set& heaps = cache.heaps;
  const std::size_t most = std::min({largest_allowance, cache.settings.capacity / allowances_in_capacity,
                                     cache.store.threshold / allowances_in_threshold});
  if (item.allowance == 0) {
    const std::size_t doublings =
        std::min(heaps.heaps_with_allowance() / allowances_per_doubling, most_doublings);
    if (++item.fenced_frees >= frees_to_earn_allowance << doublings)
      heaps.set_allowance(item, std::min(first_allowance, most));
  } else if (item.allowance <= most / 2 &&
             heaps.total_allowance() + item.allowance <= largest_total_allowance) {
    heaps.set_allowance(item, item.allowance * 2);
  }
}

}  // namespace detail
CUPOOL_END_NAMESPACE
