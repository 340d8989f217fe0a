// What all parts of the engine work on: a pool's source, its segments and its heaps. Each part keeps the rest
// of its state to itself.
#pragma once

#include <memory>
#include <utility>

#include <cupool/detail/hit/live_gauge.hpp>

#include "../../backing/memory_source.hpp"
#include "../../backing/page_map.hpp"
#include "../../order/graph_set.hpp"
#include "../terms.hpp"
#include "../tuning.hpp"
#include "return_log.hpp"
#include "segment_store.hpp"
#include "tokens.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

struct cache_core {
  cache_core(std::unique_ptr<memory_source> from, const cache_settings& wanted, heap_directory& directory,
             live_gauge& counts)
      : source{std::move(from)},
        settings{wanted},
        gauge{counts},
        store{settings, can.scratch != nullptr ? &can.scratch->shared_bytes() : nullptr},
        heaps{directory, most_stream_heaps} {}

  const std::unique_ptr<memory_source> source;
  const memory_source::abilities& can = source->can();
  const cache_settings settings;

  /// A source that cannot take memory back in a stream's order, or whose pages can move, gives runs.
  const bool cuts_runs = settings.caching && (can.remapper != nullptr || !can.releases_in_order);

  live_gauge& gauge;

  /// A hit does not take it, and no driver call that can block runs under it. See `pool_guard` and
  /// `pool_lock`.
  alignas(64) pool_mutex mutex;

  segment_store store CUPOOL_POOL_GUARDED;
  heap_set heaps;
  graph_set graphs{heaps};
  return_log returns CUPOOL_POOL_GUARDED;
  token_desk tokens{source->service};
};

/// Whether a segment can go back to the source only once all its work has ended.
inline bool must_finish(const cache_core& cache, const segment& item) noexcept {
  return item.is_mapped_alone() || (!item.from_runs() && !cache.can.releases_in_order);
}

/// Holds the pool's mutex for a scope that needs no fence and returns no segment.
class CUPOOL_SCOPED_LOCK pool_guard {
 public:
  explicit pool_guard(cache_core& cache) CUPOOL_ACQUIRES(the_pool_mutex) : lock_{cache.mutex} {}
  ~pool_guard() CUPOOL_RELEASES() {}

 private:
  std::lock_guard<pool_mutex> lock_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
