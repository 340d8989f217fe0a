// Everything that a pool's cache consists of. The headers beside this one each do one job on it.
#pragma once

#include <atomic>
#include <cupool/detail/hit/live_gauge.hpp>
#include <list>
#include <memory>
#include <thread>
#include <unordered_map>
#include <vector>

#include "../backing/memory_source.hpp"
#include "../backing/page_map.hpp"
#include "../backing/plain_memory.hpp"
#include "../order/contest.hpp"
#include "../order/graph_set.hpp"
#include "page_policy.hpp"
#include "recurrence.hpp"
#include "segment_store.hpp"
#include "terms.hpp"
#include "tuning.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// A stream given to `record_stream`, with the context that a default stream meant there.
struct recorded_stream {
  CUstream stream;
  context_ref context;
};

/// The old address of pages that have moved. It stays mapped until an epoch of `user` has completed.
struct page_alias {
  extent span;
  stream_heap* user = nullptr;
  std::uint64_t epoch = 0;
};

struct cache_state {
  cache_state(std::unique_ptr<memory_source> from, const cache_settings& wanted, heap_directory& directory,
              live_gauge& counts, void (*last_resort)(waiting) noexcept)
      : source{std::move(from)},
        settings{wanted},
        reclaim_ended_pools{last_resort},
        gauge{counts},
        store{settings, scratch != nullptr ? &scratch->shared_bytes() : nullptr},
        heaps{directory, most_stream_heaps} {}

  /// Whether the pool may use the driver's at all. Another process could not import such a block as it does
  /// pages.
  [[nodiscard]] bool has_driver_pool() const noexcept {
    return plain == nullptr && (pages == nullptr || !pages->is_shareable());
  }

  const std::unique_ptr<memory_source> source;
  page_map* const pages = source->pages();      ///< Null unless the pool is on pages.
  plain_memory* const plain = source->plain();  ///< Null unless it caches plain allocations.
  run_memory* const runs = pages != nullptr ? static_cast<run_memory*>(pages) : plain;
  page_map* const scratch = source->scratch();  ///< For graph groups. Null if the pool can have none.
  const cache_settings settings;
  void (*const reclaim_ended_pools)(waiting) noexcept;
  live_gauge& gauge;
  std::atomic<bool> has_reclaimers{false};

  /// A hit does not take it, and no driver call that can block runs under it. See `pool_guard` and
  /// `pool_lock`.
  alignas(64) pool_mutex mutex;
  segment_store store CUPOOL_POOL_GUARDED;
  heap_set heaps;
  graph_set graphs{heaps};
  /// Each entry has one hold on its block.
  std::unordered_map<block*, std::vector<recorded_stream>> recorded CUPOOL_POOL_GUARDED;
  std::uint64_t shortages CUPOOL_POOL_GUARDED = 0;  ///< Frees that found their heap's share too small.
  /// Set once a block whose birth has no fence was freed off its stream, and so could not go back at once.
  bool fences_every_birth CUPOOL_POOL_GUARDED = false;
  bool has_had_groups CUPOOL_POOL_GUARDED = false;   ///< So any heap may have a segment on their pages.
  bool has_loose_frees CUPOOL_POOL_GUARDED = false;  ///< Spares other pools a look at every heap.
  recent_sizes missed_sizes CUPOOL_POOL_GUARDED;
  page_policy policy CUPOOL_POOL_GUARDED{read_clock()};
  std::list<page_alias> aliases CUPOOL_POOL_GUARDED;
  /// Its pages exceed a threshold that was lowered. Their segments are then all `one_off`.
  bool shrinks_pages CUPOOL_POOL_GUARDED = false;
  contested_streams contested CUPOOL_POOL_GUARDED;
  std::vector<std::weak_ptr<reclaimer>> reclaimers CUPOOL_POOL_GUARDED;
  std::shared_ptr<const out_of_memory_handler> handler CUPOOL_POOL_GUARDED;
  std::vector<std::thread::id> in_handler CUPOOL_POOL_GUARDED;
};

/// Holds the pool's mutex for a scope that needs no fence and returns no segment.
class CUPOOL_SCOPED_LOCK pool_guard {
 public:
  explicit pool_guard(cache_state& cache) CUPOOL_ACQUIRES(the_pool_mutex) : lock_{cache.mutex} {}
  ~pool_guard() CUPOOL_RELEASES() {}

 private:
  std::lock_guard<pool_mutex> lock_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
