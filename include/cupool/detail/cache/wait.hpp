// The waits behind exhaustion and trim. Call these with no lock held; none holds one while it waits.
#pragma once

#include <algorithm>
#include <cupool/detail/cache/collect.hpp>
#include <cupool/detail/driver/profiler.hpp>
#include <vector>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Other processes and the driver's graph thread release memory at their own pace. In pauses.
inline constexpr int patience_with_importers = 10000;
inline constexpr int patience_with_graphs = 100;

struct heap_epoch {
  stream_heap* heap;
  std::uint64_t epoch;
};

/// The work that stands between a pool and the memory that was freed in it.
struct pending_work {
  std::vector<heap_epoch> fenced;
  bool unfenced = false;

  [[nodiscard]] bool any() const noexcept { return unfenced || !fenced.empty(); }
};

enum class wanted_memory { idle_segments, any_free_block };

inline pending_work find_pending_work(cache_state& cache, wanted_memory wanted) {
  const std::lock_guard guard{cache.mutex};
  pending_work work;
  for (stream_heap& item : cache.heaps.all()) {
    const auto is_freed = [](const stream_heap::hold& h) { return h.item->state != block::status::live; };
    const auto newest = std::find_if(item.holds.rbegin(), item.holds.rend(), is_freed);
    std::uint64_t epoch = std::max(item.last_driver_free, newest != item.holds.rend() ? newest->epoch : 0);
    const heap_lock lock{item};
    for (segment& owned : item.segments()) {
      if (owned.stamp <= std::max(epoch, item.fences.completed())) continue;
      const auto is_free = [](block& b) { return b.state == block::status::free; };
      if (wanted == wanted_memory::idle_segments ? owned.used == 0 : owned.find_block(is_free) != nullptr) {
        epoch = owned.stamp;
      }
    }
    work.unfenced = work.unfenced || epoch > item.fences.fenced();
    epoch = std::min(epoch, item.fences.fenced());
    if (epoch > item.fences.completed()) work.fenced.push_back({&item, epoch});
  }
  return work;
}

/// A stream that keeps freeing one block keeps its whole segment's stamp pending. Retiring its heap stops
/// that.
inline void freeze_busy_heaps(cache_state& cache) {
  const std::lock_guard guard{cache.mutex};
  for (stream_heap& item : cache.heaps.all()) {
    if (item.role != heap_role::stream) continue;
    std::uint64_t newest = 0;
    {
      const heap_lock lock{item};
      for (const segment& owned : item.segments()) newest = std::max(newest, owned.stamp);
    }
    if (newest > item.fences.completed() && newest <= item.fences.fenced()) cache.heaps.retire(item);
  }
}

/// Polls until any of `fences` has got further, and drops the ones that are done. Blocking on one event could
/// wait for a long kernel when a short one would have freed enough. Also returns now and then without
/// progress, since another thread may have freed memory.
inline void wait_for_progress(cache_state& cache, std::vector<heap_epoch>& fences) {
  const profiler_range range{"wait for streams"};
  for (int pauses = 0; pauses < 64; ++pauses, driver().pause()) {
    require_driver_usable();
    const std::lock_guard lock{cache.mutex};
    bool progress = false;
    for (heap_epoch& fence : fences) {
      fence.epoch = std::min(fence.epoch, fence.heap->fences.fenced());  // A promised fence may have failed.
      const std::uint64_t before = fence.heap->fences.completed();
      if (const CUresult result = cache.heaps.poll(*fence.heap)) {
        throw_cuda_error(result, driver().event_query.symbol);
      }
      progress = progress || fence.heap->fences.completed() != before || before >= fence.epoch;
    }
    const auto done = [](const heap_epoch& fence) { return fence.heap->fences.completed() >= fence.epoch; };
    fences.erase(std::remove_if(fences.begin(), fences.end(), done), fences.end());
    if (progress) return;
  }
}

/// Waits for all work in every context, which covers destroyed streams and green contexts too. Invalidates
/// any open capture.
inline void wait_for_everything(cache_state& cache) {
  const profiler_range range{"wait for the device"};
  std::vector<heap_epoch> ended;
  std::vector<context_ref> known{current_context()};
  {
    const std::lock_guard guard{cache.mutex};
    for (stream_heap& item : cache.heaps.all()) {
      const heap_lock lock{item};
      ended.push_back({&item, item.end_epoch()});
    }
    for (event_pool& events : cache.heaps.contexts()) {
      if (events.status() != CUDA_ERROR_CONTEXT_IS_DESTROYED) known.push_back(events.context());
    }
  }

  // An unfenced free may have come from a stream of any device that has inherited a handle.
  std::vector<CUcontext> contexts = active_primary_contexts();
  for (const context_ref& context : known) {
    if (std::count(contexts.begin(), contexts.end(), context.handle) == 0 && !context.destroyed()) {
      contexts.push_back(context.handle);
    }
  }
  for (CUcontext context : contexts) {
    const context_guard current{context};
    driver().context_synchronize.checked();
  }

  const std::lock_guard guard{cache.mutex};
  for (const heap_epoch& item : ended) {
    cache.heaps.complete_through(*item.heap, item.epoch);
    cache.heaps.revoke_allowance(*item.heap);  // Frees the places of streams that are gone.
  }
  cache.contested.clear();  // Their handles may have passed to other streams.
}

/// Says whether more may come back soon.
inline bool run_reclaimers(cache_state& cache, bool urgent) {
  if (!cache.has_reclaimers.load(std::memory_order_acquire)) return false;
  std::vector<std::weak_ptr<reclaimer>> reclaimers;
  {
    const std::lock_guard lock{cache.mutex};
    reclaimers = cache.reclaimers;
  }
  bool more = false;
  for (const std::weak_ptr<reclaimer>& entry : reclaimers) {
    if (const std::shared_ptr<reclaimer> target = entry.lock()) more = target->reclaim(urgent) || more;
  }
  return more;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
