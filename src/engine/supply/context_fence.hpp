// Context fences, which bring the memory of loose frees within other streams' reach.
//
// PyTorch and CuPy let only a block's own stream reuse it. So their programs free a block that a second
// stream still uses, and order the two streams only before the first allocates again, or never. No fence on
// either stream covers that. A context fence follows all streams. But it invalidates any capture that was not
// announced, so one is recorded only when much memory depends on it.
//
// That is before the pool would run short, before an announced capture begins, and when the old addresses of
// pages pile up. test/torch/late_order.cpp checks that nothing else lets a loose heap's memory go early, and
// that no announced capture is broken.
#pragma once

#include <algorithm>
#include <vector>

#include "../../driver/capture_gate.hpp"
#include "../core/runs.hpp"
#include "attempt.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// The free bytes of the heap's runs whose stamps are above `after`, and at most `through`.
inline std::size_t run_bytes_between(stream_heap& item, std::uint64_t after, std::uint64_t through) noexcept
    CUPOOL_REQUIRES(item.lock) {
  std::size_t bytes = 0;
  item.blocks().search_runs(1, [&](const block& roomy) {
    for_each_stretch(roomy, through, [&](extent span) { bytes += span.size; });
    for_each_stretch(roomy, after, [&](extent span) { bytes -= span.size; });
    return false;
  });
  return bytes;
}

/// The same with its idle segments, which a loose heap keeps whole until they have finished. `asking` has its
/// own runs within reach.
inline std::size_t free_bytes_between(stream_heap& item, std::uint64_t after, std::uint64_t through,
                                      const stream_heap* asking) noexcept CUPOOL_LOCKED {
  const bool has_runs = &item != asking && item.runs() != 0;
  if (after == through || !(has_runs || item.is_loose)) return 0;
  const heap_lock lock{item};
  std::size_t bytes = has_runs ? run_bytes_between(item, after, through) : 0;
  if (!item.is_loose) return bytes;
  for (const segment& idle : item.blocks().idle_segments()) {
    const std::uint64_t stamp = item.newest_stamp_in(idle);
    bytes += after < stamp && stamp <= through ? idle.size : 0;
  }
  return bytes;
}

/// What only a new context fence can bring within the reach of `asking`, which may be null.
inline std::size_t unfenced_loose_bytes(cache_core& cache, const stream_heap* asking) noexcept CUPOOL_LOCKED {
  std::size_t bytes = 0;
  for (stream_heap& item : cache.heaps.all()) {
    const timeline* const line = cache.heaps.context_fences_of(item);
    if (line == nullptr) continue;
    bytes += free_bytes_between(item, line->fenced(), item.epoch(), asking);
    for (auto hold = item.holds.rbegin(); !item.is_loose && hold != item.holds.rend(); ++hold) {
      if (hold->epoch <= line->fenced()) break;
      bytes += hold->item->size;
    }
  }
  return bytes;
}

/// One context fence for each heap that needs them.
class context_fencing {
 public:
  explicit context_fencing(pool_lock& lock) noexcept : lock_{lock}, cache_{lock.cache} {}

  /// Releases the mutex. Needs `between_captures` and a `driver_scope`.
  void run() CUPOOL_LOCKED {
    const profiler_range range{"fence contexts"};
    const context_ref home =
        lock_.unlocked([&] { return context_ref::of(cache_.source->service.context()); });
    event_pool& events = lock_.events_of(home);
    for (event_pool& known : cache_.heaps.event_pools()) {
      if (known.status() != CUDA_ERROR_CONTEXT_IS_DESTROYED) add_context(known.context().handle);
    }
    if (!lock_.unlocked([&] { return add_peers(), !has_blocking_capture(); })) return;

    promises_.reserve(cache_.heaps.all().size());
    for (stream_heap& item : cache_.heaps.all()) promise(item, events);
    for (promised_fence& fence : promises_) fence.event = lock_.spare_event(events);
    const bool recorded = lock_.unlocked([&] { return try_record(events); });
    for (promised_fence& fence : promises_) {
      if (!recorded) events.give(std::exchange(fence.event, nullptr));
      fence.line->add(fence.event, fence.epoch, timeline::purpose::progress);
      poll_fences(*fence.heap);
    }
  }

 private:
  struct promised_fence {
    stream_heap* heap;
    timeline* line;
    std::uint64_t epoch;
    CUevent event = nullptr;
  };

  void add_context(CUcontext context) {
    if (std::count(contexts_.begin(), contexts_.end(), context) == 0) contexts_.push_back(context);
  }

  void add_peers() CUPOOL_UNLOCKED {
    memory_source& source = *cache_.source;
    const auto is_peer = [&](int device) {
      return device != source.service.device() && source.is_accessible_from(device);
    };
    for (CUcontext context : active_primary_contexts(is_peer)) add_context(context);
  }

  /// The only kind of capture that the driver lets on about.
  [[nodiscard]] bool has_blocking_capture() const {
    return std::any_of(contexts_.begin(), contexts_.end(), [](CUcontext context) {
      const context_guard current{context};
      return is_capturing(CU_STREAM_LEGACY) != false;
    });
  }

  void promise(stream_heap& item, event_pool& events) noexcept CUPOOL_LOCKED {
    timeline* const line = cache_.heaps.context_fences_of(item);
    if (line == nullptr) return;
    if (!line->uses(events)) {  // At first, and after a device reset.
      poll_fences(item);
      if (line->pending() || line->has_promises()) return;
      line->attach(events);
    }
    const heap_lock locked{item};
    const std::uint64_t epoch = item.end_epoch();
    line->promise(epoch);
    promises_.push_back({&item, line, epoch});
  }

  /// An event follows one context, so with several, a stream of the pool's own follows them all.
  bool try_record(const event_pool& events) const noexcept CUPOOL_UNLOCKED try {
    const bool is_alone = contexts_.size() == 1;
    for (CUcontext context : contexts_) {
      const context_scope scope{context};
      if (!is_alone) make_wait(events.own_stream(), event_after_everything().get());
    }
    const context_scope scope{events.context().handle};
    for (const promised_fence& fence : promises_) {
      if (fence.event == nullptr) continue;
      is_alone ? record_after_everything(fence.event) : record_event(fence.event, events.own_stream());
    }
    return true;
  } catch (...) {
    return false;
  }

  pool_lock& lock_;
  cache_core& cache_;
  std::vector<CUcontext> contexts_;
  std::vector<promised_fence> promises_;
};

/// Does nothing during a capture. Says whether it released the mutex.
inline bool fence_contexts(pool_lock& lock) CUPOOL_LOCKED {
  const between_captures pass;
  if (pass) context_fencing{lock}.run();
  return static_cast<bool>(pass);
}

/// Whether enough memory is out of the reach of `asking`, which may be null.
inline bool is_worth_a_context_fence(cache_core& cache, const stream_heap* asking) noexcept CUPOOL_LOCKED {
  if (!cache.heaps.has_loose_frees()) return false;
  return unfenced_loose_bytes(cache, asking) >= (cache.settings.caching ? least_for_context_fence : 1);
}

/// For a miss. Says whether it released the mutex.
inline bool fence_contexts_in(attempt& current) CUPOOL_LOCKED {
  const request& wanted = current.wanted;
  if (wanted.may_wait == waiting::forbidden || !wanted.is_eager() || !fence_contexts(current.lock))
    return false;
  current.find_heap_again();
  return true;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
