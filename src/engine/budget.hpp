// How much memory that is not live a pool may keep, and how much of that each heap gets.
#pragma once

#include <algorithm>

#include "state.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline std::size_t budget(const cache_state& cache) noexcept CUPOOL_LOCKED {
  return std::min({base_budget + cache.store.peak_bytes() / budgets_in_peak,
                   cache.store.capacity / budgets_in_capacity, cache.store.threshold / budgets_in_threshold});
}

inline std::size_t with_overdraft(std::size_t bytes) noexcept { return bytes + bytes / overdraft_divisor; }

/// Whether the pool has a limit or a threshold. It would then have to wait for the whole device to get back
/// what no fence covers, and often.
inline bool is_bounded(const cache_state& cache) noexcept CUPOOL_LOCKED {
  return cache.store.capacity != SIZE_MAX || cache.store.threshold != SIZE_MAX;
}

/// Whether the gaps between live blocks, or the blocks that wait for other streams, are far beyond the
/// budget.
inline bool has_surplus(cache_state& cache) noexcept CUPOOL_LOCKED {
  const ledger& books = cache.heaps.books();
  return books.slack() + books.held_bytes * overdraft_divisor > with_overdraft(budget(cache));
}

/// Whether a block that is freed on another stream than its heap's can wait in the cache.
inline bool may_hold(cache_state& cache, const block& item) noexcept CUPOOL_LOCKED {
  if (item.parent->transient && cache.store.threshold != SIZE_MAX) return false;
  return cache.heaps.books().held_bytes + item.size <= budget(cache) / overdraft_divisor;
}

/// What a heap may keep.
struct ration {
  std::size_t idle;
  std::size_t unfenced;  ///< Never more than `idle`, and never zero.
};

inline ration ration_of(cache_state& cache, const stream_heap& item) noexcept CUPOOL_LOCKED {
  const ledger& books = cache.heaps.books();
  const std::size_t all = budget(cache);
  const std::size_t least =
      std::clamp<std::size_t>(all, 1, cache.settings.shareable ? least_shareable_share : least_share);
  const std::size_t unclaimed = saturating_minus(all, books.claims() - item.claim + books.held_bytes);
  // A small block can turn an idle segment into a gap, so the others' gaps count too. But a busy stream keeps
  // its part.
  const std::size_t beside_gaps =
      saturating_minus(with_overdraft(all), books.slack() - item.slack + books.held_bytes);
  const std::size_t part = item.allowance != 0 ? all / cache.heaps.heaps_with_allowance() : 0;
  const std::size_t left = std::min(unclaimed, std::max(beside_gaps, part));
  const std::size_t idle = std::max(least, left - left / newcomers_divisor);
  const std::size_t unfenced =
      saturating_minus(all - all / fenced_reserve_divisor, cache.heaps.total_allowance() - item.allowance);
  return {idle, std::clamp(unfenced, least, idle)};
}

inline std::size_t allowance_for(std::size_t kept) noexcept {
  return kept + kept / allowance_margin_divisor + least_share;
}

/// Counts bytes that the heap's stream has got from the source or given back, and says whether a fence must
/// follow. Without one, a full pool could only wait for the whole device to get them.
inline bool traffic_needs_fence(const cache_state& cache, stream_heap& item,
                                std::size_t bytes) noexcept CUPOOL_LOCKED {
  item.unfenced_traffic += bytes;
  return item.unfenced_traffic >= item.allowance || item.role != heap_role::stream || is_bounded(cache);
}

/// Counts a fenced free of the heap's own block, and says whether the heap may have an allowance.
inline bool earns_allowance(cache_state& cache, stream_heap& item) noexcept CUPOOL_LOCKED {
  const std::size_t doublings =
      std::min(cache.heaps.heaps_with_allowance() / allowances_per_doubling, most_doublings);
  return item.allowance != 0 || ++item.fenced_frees >= frees_to_earn_allowance << doublings;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
