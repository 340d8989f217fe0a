// Taking back what has become free, and returning segments to the driver. Nothing here waits for user work.
// All of it needs the pool's mutex.
#pragma once

#include <cupool/detail/cache/state.hpp>
#include <vector>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Returns a segment whose only block is held. `stream` must be ordered after every use of it.
inline bool free_segment(cache_state& cache, segment& item, CUstream stream) noexcept {
  const relaxed_capture relaxed;
  ++cache.store.driver_calls;
  if (driver().pool_free(item.base, stream) != CUDA_SUCCESS) return false;
  {
    stream_heap& owner = owner_of(item);
    const heap_lock lock{owner};
    owner.remove(item);
  }
  cache.store.erase(item);
  return true;
}

/// Returns those idle segments of `from` that `choose` accepts, and gives their size. They go on the stream
/// of `via`, which may then include its own unfinished ones, or else on the service stream.
template <class Choose>
std::size_t give_back(cache_state& cache, stream_heap& from, stream_heap* via, Choose choose) {
  if (from.role == heap_role::lane) return 0;
  CUstream stream = via != nullptr ? via->stream : nullptr;
  std::vector<segment*> chosen;
  {
    const heap_lock lock{from};
    for (segment& idle : from.idle_segments()) {
      if (idle.keeps == 0 && (&from == via || from.has_finished_with(idle)) && choose(idle)) {
        chosen.push_back(&idle);
      }
    }
    if (chosen.empty()) return 0;
    if (via == nullptr) stream = cache.home.service_stream();
    for (segment* idle : chosen) from.hold_back(*idle);
  }

  std::size_t returned = 0;
  for (segment* idle : chosen) {
    const std::size_t size = idle->size;
    if (free_segment(cache, *idle, stream)) {
      returned += size;
    } else {
      const heap_lock lock{from};
      from.release(idle->first());
    }
  }
  if (via != nullptr) via->note_driver_free();
  return returned;
}

inline void give_back_transient(cache_state& cache, stream_heap& from) {
  if (cache.store.has_transient())
    give_back(cache, from, nullptr, [](segment& idle) { return idle.transient; });
}

inline bool has_idle_segments(stream_heap& item) noexcept {
  const heap_lock lock{item};
  return !item.idle_segments().empty();
}

/// Ends the holds whose fences have completed and whose graphs are gone, in up to `most` heaps.
/// Returns the heaps that it looked at.
inline std::vector<stream_heap*> collect(cache_state& cache, std::size_t most = SIZE_MAX) {
  cache.graphs.collect();
  std::vector<stream_heap*> visited = cache.heaps.next_active(most);
  for (stream_heap* item : visited) {
    if (!item->holds.empty()) cache.heaps.poll(*item);
  }
  for (stream_heap* item : visited) {
    if (item->role == heap_role::retired || (cache.store.has_transient() && has_idle_segments(*item))) {
      cache.heaps.poll(*item);
    }
    cache.heaps.tidy(*item);
  }
  for (stream_heap* item : visited) give_back_transient(cache, *item);
  return visited;
}

/// Polls every heap, then returns finished idle segments until only `keep` bytes of segments are left.
inline void give_back_finished(cache_state& cache, std::size_t keep = 0) {
  for (stream_heap& item : cache.heaps.all()) {
    cache.heaps.poll(item);
    item.fences.tell_driver();
  }
  for (stream_heap* item : collect(cache)) {
    std::size_t left = cache.store.bytes();
    give_back(cache, *item, nullptr, [&](segment& idle) {
      if (left <= keep) return false;
      left -= idle.size;
      return true;
    });
    cache.heaps.tidy(*item);
  }
}

/// Makes segments transient, idle ones first, until the others fit `limit`.
inline void limit_cache(cache_state& cache, std::size_t limit) {
  cache.store.rules.cache_limit = limit;
  for (const bool only_idle : {true, false}) {
    for (auto& [base, item] : cache.store.all()) {
      if (!cache.store.over_cache_limit()) break;
      stream_heap& owner = owner_of(item);
      const heap_lock lock{owner};
      if (only_idle && item.used != 0) continue;
      cache.store.make_transient(item);
      owner.fence_limit = 0;
    }
  }
  collect(cache);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
