// The waits behind exhaustion and trim. None holds a lock while it waits.
#pragma once

#include <algorithm>
#include <vector>

#include "../../driver/capture_gate.hpp"
#include "../../driver/profiler.hpp"
#include "collect.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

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

/// The last epoch of `item` that keeps a freed block from reuse.
inline std::uint64_t awaited_hold(const stream_heap& item) noexcept CUPOOL_LOCKED {
  const auto is_freed = [](const stream_heap::hold& h) { return h.item->state != block::status::live; };
  const auto newest = std::find_if(item.holds.rbegin(), item.holds.rend(), is_freed);
  return newest != item.holds.rend() ? newest->epoch : 0;
}

/// The stamp that must complete before all that `item` has of `wanted` is free for others.
inline std::uint64_t awaited_stamp(stream_heap& item, wanted_memory wanted) CUPOOL_LOCKED {
  std::uint64_t epoch = item.last_return;
  const heap_lock lock{item};
  for (segment& owned : item.segments()) {
    const auto is_free = [](block& b) { return b.state == block::status::free; };
    // A run can give up its free pages, whatever else is in it.
    const bool must_be_idle = wanted == wanted_memory::idle_segments && !owned.is_run();
    if (must_be_idle ? owned.idle() : owned.find_block(is_free) != nullptr) {
      epoch = std::max(epoch, item.newest_stamp_in(owned));
    }
  }
  return epoch;
}

inline pending_work find_pending_work(cache_core& cache, wanted_memory wanted) CUPOOL_UNLOCKED {
  const pool_guard guard{cache};
  pending_work work;
  for (stream_heap& item : cache.heaps.all()) {
    const std::uint64_t stamp = awaited_stamp(item, wanted);
    const std::uint64_t awaited = std::max(awaited_hold(item), item.is_loose ? 0 : stamp);
    work.unfenced =
        work.unfenced || awaited > item.fences.fenced() || (item.is_loose && stamp > item.finished_epoch());
    const std::uint64_t epoch = std::min(awaited, item.fences.fenced());
    if (epoch > item.fences.completed()) work.fenced.push_back({&item, epoch});
  }
  return work;
}

/// A stream that keeps freeing one block keeps the free memory beside it from ever finishing. Retiring its
/// heap stops that.
inline void retire_restamping_heaps(cache_core& cache) CUPOOL_UNLOCKED {
  const pool_guard guard{cache};
  for (stream_heap& item : cache.heaps.all()) {
    if (item.role != heap_role::stream || item.is_loose) continue;
    std::uint64_t newest = 0;
    {
      const heap_lock lock{item};
      for (const segment& owned : item.segments()) newest = std::max(newest, item.newest_stamp_in(owned));
    }
    if (newest > item.fences.completed() && newest <= item.fences.fenced()) cache.heaps.retire(item);
  }
}

/// Polls until any of `fences` has got further, and drops the ones that are done. Blocking on one event could
/// wait for a long kernel when a short one would have freed enough. Also returns now and then without
/// progress.
inline void wait_for_progress(cache_core& cache, std::vector<heap_epoch>& fences) CUPOOL_UNLOCKED {
  const profiler_range range{"wait for streams"};
  for (int pauses = 0; pauses < pauses_between_searches; ++pauses, pause_for_gpu()) {
    require_driver_usable();
    const pool_guard guard{cache};
    bool progress = false;
    for (heap_epoch& fence : fences) {
      fence.epoch = std::min(fence.epoch, fence.heap->fences.fenced());  // A promised fence may have failed.
      const std::uint64_t before = fence.heap->fences.completed();
      if (const CUresult result = poll_fences(*fence.heap)) throw_query_failure(result);
      progress = progress || fence.heap->fences.completed() != before || before >= fence.epoch;
      if (fence.heap->fences.completed() >= fence.epoch) fence.heap = nullptr;
    }
    const auto is_done = [](const heap_epoch& fence) { return fence.heap == nullptr; };
    fences.erase(std::remove_if(fences.begin(), fences.end(), is_done), fences.end());
    if (progress) return;
  }
}

/// Waits for all work in every context, which covers destroyed streams and green contexts too. Invalidates
/// any open capture.
inline void wait_for_device(cache_core& cache) CUPOOL_UNLOCKED {
  const profiler_range range{"wait for the device"};
  std::vector<heap_epoch> ended;
  std::vector<context_ref> known{current_context()};
  {
    const pool_guard guard{cache};
    for (stream_heap& item : cache.heaps.all()) {
      const heap_lock lock{item};
      ended.push_back({&item, item.end_epoch()});
    }
    for (event_pool& events : cache.heaps.event_pools()) {
      if (events.status() != CUDA_ERROR_CONTEXT_IS_DESTROYED) known.push_back(events.context());
    }
  }

  // Any device's streams may still use the block of a loose free.
  std::vector<CUcontext> contexts = active_primary_contexts();
  for (const context_ref& context : known) {
    if (std::count(contexts.begin(), contexts.end(), context.handle) == 0 && !context.destroyed()) {
      contexts.push_back(context.handle);
    }
  }
  for (CUcontext context : contexts) {
    const context_guard current{context};
    synchronize_context();
  }

  const pool_guard guard{cache};
  for (const heap_epoch& item : ended) {
    complete_through(*item.heap, item.epoch);
    cache.heaps.revoke_allowance(*item.heap);  // Its stream may be gone.
  }
  cache.heaps.note_wait_for_device();
}

/// Says whether it waited.
inline bool wait_for_device_between_captures(cache_core& cache) CUPOOL_UNLOCKED {
  const between_captures pass;
  if (pass) wait_for_device(cache);
  return static_cast<bool>(pass);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
