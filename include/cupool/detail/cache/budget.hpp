// How much memory that is not live a pool may keep, and how much of that each heap gets.
#pragma once

#include <algorithm>
#include <cupool/detail/cache/state.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline std::size_t budget(const cache_state& cache) noexcept CUPOOL_LOCKED {
  return std::min({base_budget + cache.store.peak_bytes() / budgets_in_peak,
                   cache.settings.capacity / budgets_in_capacity, cache.store.threshold / budgets_in_threshold});
}

/// Whether the heaps' free memory, with the gaps between live blocks, is far beyond the budget.
inline bool has_surplus(cache_state& cache) noexcept CUPOOL_LOCKED {
  const std::size_t most = budget(cache);
  return cache.heaps.books().slack() > most + most / overdraft_divisor;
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
  const std::size_t least = std::clamp<std::size_t>(all, 1, cache.settings.shareable ? least_shareable_share : least_share);
  const std::size_t left = saturating_minus(all, books.claims() - item.claim + books.held_bytes);
  const std::size_t idle = std::max(least, left - left / newcomers_divisor);
  const std::size_t unfenced = saturating_minus(all - all / fenced_reserve_divisor, cache.heaps.total_allowance() - item.allowance);
  return {idle, std::clamp(unfenced, least, idle)};
}

inline std::size_t allowance_for(std::size_t kept) noexcept { return kept + kept / allowance_margin_divisor + least_share; }

/// Counts a fenced free of the heap's own block, and says whether the heap may have an allowance.
inline bool earns_allowance(cache_state& cache, stream_heap& item) noexcept CUPOOL_LOCKED {
  const std::size_t doublings = std::min(cache.heaps.heaps_with_allowance() / allowances_per_doubling, most_doublings);
  return item.allowance != 0 || ++item.fenced_frees >= frees_to_earn_allowance << doublings;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
