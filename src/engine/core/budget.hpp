// How much memory that is not live a pool may keep, and how much of that each heap gets.
#pragma once

#include <algorithm>
#include <cmath>

#include "core.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline std::size_t budget(const cache_core& cache) noexcept CUPOOL_LOCKED {
  const std::size_t for_threads =
      base_budget * std::min(cache.heaps.threads() - 1, threads_to_double_budget) / threads_to_double_budget;
  return std::min({base_budget + for_threads + cache.store.peak_bytes() / budgets_in_peak,
                   cache.store.capacity / budgets_in_capacity, cache.store.threshold / budgets_in_threshold});
}

/// What the blocks that wait for other streams may add to the budget, or else the gaps between live blocks.
inline std::size_t overdraft(const cache_core& cache) noexcept CUPOOL_LOCKED { return budget(cache) / 2; }

/// The part of the budget that no fence need cover. Under a limit it fits the margin, which then spares a
/// request the wait for the device.
inline std::size_t unfenced_budget(const cache_core& cache) noexcept CUPOOL_LOCKED {
  return std::min(budget(cache), cache.store.limit() != SIZE_MAX ? margin_of(cache.store.limit()) : SIZE_MAX);
}

/// Whether the pool has a limit or a threshold. It would then have to wait for the whole device to get back
/// what no fence covers, and often.
inline bool is_bounded(const cache_core& cache) noexcept CUPOOL_LOCKED {
  return cache.store.capacity != SIZE_MAX || cache.store.threshold != SIZE_MAX;
}

/// Whether the gaps between live blocks, or the blocks that wait for other streams, are far beyond the
/// budget.
inline bool has_surplus(cache_core& cache) noexcept CUPOOL_LOCKED {
  const ledger& books = cache.heaps.books();
  return books.unused() + 2 * books.held_bytes > budget(cache) + overdraft(cache);
}

/// Whether a block that is freed on another stream than its heap's can wait in the cache.
inline bool may_hold(cache_core& cache, const block& item) noexcept CUPOOL_LOCKED {
  if (item.parent->transient && cache.store.threshold != SIZE_MAX) return false;
  return cache.heaps.books().held_bytes + item.size <= overdraft(cache);
}

/// What a heap may keep.
struct ration {
  std::size_t idle;
  std::size_t unfenced;  ///< Never more than `idle`, and never zero.
};

inline ration ration_of(cache_core& cache, const stream_heap& item) noexcept CUPOOL_LOCKED {
  const ledger& books = cache.heaps.books();
  const std::size_t all = budget(cache);
  const std::size_t least =
      std::clamp<std::size_t>(all, 1, cache.settings.shareable ? least_shareable_share : least_share);
  const std::size_t unclaimed = saturating_minus(all, books.claims() - item.claim + books.held_bytes);
  // A small block can turn an idle segment into a gap, so the others' gaps count too. But a busy stream keeps
  // its part.
  const std::size_t beside_gaps =
      saturating_minus(all + overdraft(cache), books.unused() - item.unused + books.held_bytes);
  const std::size_t part = item.allowance != 0 ? all / cache.heaps.heaps_with_allowance() : 0;
  const std::size_t left = std::min(unclaimed, std::max(beside_gaps, part));
  const std::size_t idle = std::max(least, left - left / newcomers_divisor);
  const std::size_t allowances = unfenced_budget(cache);
  const std::size_t unfenced = saturating_minus(allowances - allowances / newcomers_divisor,
                                                cache.heaps.total_allowance() - item.allowance);
  return {idle, std::clamp(unfenced, least, idle)};
}

inline std::size_t allowance_for(std::size_t kept) noexcept {
  return kept + kept / allowance_margin_divisor + least_share;
}

/// Counts bytes that the heap's stream has got from the source or given back, and says whether a fence must
/// follow. Without one, a full pool could only wait for the whole device to get them. Within its allowance
/// the heap skips it, since with many threads each record waits for the driver's lock.
inline bool traffic_needs_fence(const cache_core& cache, stream_heap& item,
                                std::size_t bytes) noexcept CUPOOL_LOCKED {
  item.unfenced_traffic += bytes;
  return item.unfenced_traffic >= item.allowance || item.role != heap_role::stream || is_bounded(cache);
}

/// Counts a free that a fence follows, and says whether the stream has made enough to skip fences. It needs
/// twice as many for each `crowd` of the `others` that do so, since their streams may all be gone.
inline bool earns_trust(std::uint64_t& fenced_frees, std::size_t others, std::size_t crowd) noexcept {
  return std::ldexp(frees_to_earn_trust, static_cast<int>(others / crowd)) <=
         static_cast<double>(++fenced_frees);
}

inline bool earns_allowance(cache_core& cache, stream_heap& item) noexcept CUPOOL_LOCKED {
  return item.allowance != 0 ||
         earns_trust(item.fenced_frees, cache.heaps.heaps_with_allowance(), crowd_of_allowances);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
