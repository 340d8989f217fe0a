// Frees: the hit, and the holds that order every other free before the block's reuse.
#pragma once

#include <cupool/detail/cache/collect.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// A free that needs more than its own heap. Runs under the pool's mutex, with one hold of its own on the
/// block.
class ordered_free {
 public:
  ordered_free(cache_state& cache, block& item) noexcept
      : cache_{cache}, item_{&item}, home_{*item.home}, owner_{owner_of(home_)} {}

  /// `stream` is null for a synchronous free. `checked` says that it is known not to capture.
  void run(CUstream stream, bool checked) noexcept {
    if (!cache_.recorded.empty()) follow_recorded_streams();
    if (stream != nullptr) {
      persevere([&] { follow(stream, checked, true); });
    } else if (owner_.arena != nullptr) {
      persevere([&] { graph_set::hold(*owner_.arena, *item_); });
    }
    if (item_ == nullptr || withheld_) return;

    const bool transient = home_.transient;
    heap_set::drop_hold(*item_);
    if (!transient) return;
    try {
      const driver_scope scope{cache_.home};
      cache_.heaps.poll(owner_);
      give_back_transient(cache_, owner_);
    } catch (...) {  // NOLINT(bugprone-empty-catch): the next miss returns the segment.
    }
  }

 private:
  /// A free cannot fail, so `step` gets a second try, and then the most cautious holds stand in for it.
  template <class Step>
  void persevere(Step step) noexcept {
    for (int tries = 0; tries < 3; ++tries) {
      try {
        if (tries < 2) return step();
        if (!in_unwatched_capture_) return hold_for_everything();
      } catch (...) {  // NOLINT(bugprone-empty-catch)
      }
    }
    withheld_ = true;  // A graph may use the block, and nothing will say when that graph is gone.
  }

  void hold_for_everything() {
    for (graph_arena* arena : {capture_, owner_.arena}) {
      if (arena != nullptr) graph_set::hold(*arena, *item_);
    }
    cache_.heaps.hold(cache_.heaps.orphans(), *item_);
  }

  void follow_recorded_streams() noexcept {
    const auto entry = cache_.recorded.find(item_);
    if (entry == cache_.recorded.end()) return;
    for (const recorded_stream& other : entry->second) {
      persevere([&] {
        const bool has_context = other.context.handle != nullptr;
        if (has_context && other.context.destroyed()) return;
        if (!has_context && is_default_stream(other.stream)) return follow_in_every_context(other.stream);
        const context_guard guard{other.context.handle};
        follow(other.stream, false, false);
      });
    }
    cache_.recorded.erase(entry);
    --item_->holds;
  }

  /// Keeps the block from anything that is not ordered after the work now queued on `stream`.
  void follow(CUstream stream, bool checked, bool last) {
    if (is_default_stream(stream) && current_context().handle == nullptr)
      return follow_in_every_context(stream);
    CUcontext current = nullptr;
    driver().context_current.checked(&current);
    const context_guard guard{current != nullptr ? nullptr : cache_.home.context()};
    follow(checked ? identify_ordinary(stream) : identify(stream), last);
  }

  /// A thread with no context has not said whose default stream it means.
  void follow_in_every_context(CUstream stream) {
    for (CUcontext context : active_primary_contexts()) {
      const context_guard guard{context};
      follow(identify(stream), false);
    }
    if (owner_.arena != nullptr) graph_set::hold(*owner_.arena, *item_);
  }

  void follow(const stream_identity& stream, bool last) {
    if (stream.capturing()) {
      in_unwatched_capture_ = true;
      graph_arena& arena = *(capture_ = &cache_.graphs.of(stream));
      in_unwatched_capture_ = false;
      if (&arena == owner_.arena) {
        if (&cache_.graphs.lane_of(stream) != &owner_) graph_set::hand_over(arena, *item_, stream.position);
        return;
      }
      graph_set::hold(arena, *item_);
    }
    if (owner_.arena != nullptr) graph_set::hold(*owner_.arena, *item_);
    if (stream.ordinary()) return follow_ordinary(cache_.heaps.of(stream), last);

    // Work from before the capture may still use the block, and no event can be recorded for it now.
    stream_heap& presumed = cache_.heaps.presumably_of(stream.handle);
    cache_.heaps.hold(presumed, *item_);
    heap_set::request_fence(presumed);
  }

  void follow_ordinary(stream_heap& on, bool last) {
    if (last && can_go_to_driver(on) && free_segment(cache_, home_, on.stream)) {
      item_ = nullptr;
      on.note_driver_free();
    } else if (&on == &owner_) {
      const heap_lock lock{on};
      home_.stamp = on.epoch();
      if (!home_.transient) cache_.heaps.earn(on, cache_.store.rules.largest_allowance());
    } else {
      cache_.heaps.hold(on, *item_);
    }
    cache_.heaps.fence(on, on.stream);
  }

  /// Whether the block is a driver allocation of its own that waits for nothing but the stream of `on`.
  bool can_go_to_driver(const stream_heap& on) noexcept {
    if (home_.kind != segment_kind::dedicated || item_->holds != 1 || withheld_ || home_.keeps != 0)
      return false;
    if (&on == &owner_) return true;
    if (under_compute_sanitizer()) return false;  // It may not see that the allocation came first.
    cache_.heaps.poll(owner_);
    return owner_.has_finished_with(home_);
  }

  cache_state& cache_;
  block* item_;  ///< Null once the driver has it.
  segment& home_;
  stream_heap& owner_;
  graph_arena* capture_ = nullptr;
  bool in_unwatched_capture_ = false;
  bool withheld_ = false;
};

CUPOOL_NOINLINE inline void deallocate_on_miss(cache_state& cache, CUstream stream, bool checked,
                                               void* pointer, std::size_t bytes) noexcept {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  std::unique_lock pool_lock{cache.mutex};
  const segment* const home = cache.store.containing(address);
  block* item = nullptr;
  if (home != nullptr) {
    stream_heap& owner = owner_of(*home);
    const heap_lock lock{owner};
    item = owner.find_live(address);
    if (item != nullptr) {
      owner.hold_back(*item);
      ++item->holds;
    }
  }
  if (item != nullptr) return ordered_free{cache, *item}.run(stream, checked);

  pool_lock.unlock();
  report({pointer, bytes,
          home != nullptr ? "it was freed already, or is not the start of a block"
                          : "it is not from this pool, or was freed already"});
}

/// Needs the heap's lock. Null unless the block is live in `from` and its free concerns no one else.
CUPOOL_INLINE block* find_plain_block(stream_heap& from, void* pointer) noexcept {
  from.settle();
  block* const item = from.find_live(reinterpret_cast<std::uintptr_t>(pointer));
  return CUPOOL_LIKELY(item != nullptr && item->holds == 0 && !item->home->transient) ? item : nullptr;
}

/// The hit, for a stream that does not capture. It records no event: only this heap's stream gets the block.
///
/// It does not ask a created stream for its id. If the handle has passed to a new stream, the block lands in
/// an epoch of the old heap that is never fenced, and no allocation trusts that heap again.
CUPOOL_INLINE bool deallocate_cached(cache_state& cache, CUstream stream, void* pointer) noexcept {
  unsigned long long id = 0;
  if (is_default_stream(stream) && driver().stream_id(stream, &id) != CUDA_SUCCESS) return false;
  const std::uintptr_t key = heap_directory::key_of(stream, id);
  stream_heap* const to = cache.heaps.directory().find(key);
  if (CUPOOL_UNLIKELY(to == nullptr)) return false;

  const std::lock_guard lock{to->lock};
  if (CUPOOL_UNLIKELY(to->key.load(std::memory_order_relaxed) != key)) return false;
  block* const item = find_plain_block(*to, pointer);
  if (CUPOOL_UNLIKELY(item == nullptr)) return false;
  segment& home = *item->home;
  if (CUPOOL_UNLIKELY(to->unfenced_idle_bytes() + (home.used == 1 ? home.size : 0) >= to->fence_limit))
    return false;
  home.stamp = to->epoch();
  to->stash(*item);
  return true;
}

CUPOOL_INLINE bool deallocate_cached_sync(cache_state& cache, void* pointer) noexcept {
  stream_heap& host = cache.heaps.host();
  const std::lock_guard lock{host.lock};
  block* const item = find_plain_block(host, pointer);
  if (item != nullptr) host.stash(*item);
  return item != nullptr;
}

/// A null `stream` means synchronous.
CUPOOL_INLINE void deallocate(cache_state& cache, CUstream stream, void* pointer,
                              std::size_t bytes) noexcept {
  const bool checked = stream != nullptr && surely_not_capturing(stream);
  if (CUPOOL_LIKELY(checked) ? deallocate_cached(cache, stream, pointer)
                             : stream == nullptr && deallocate_cached_sync(cache, pointer)) {
    return;
  }
  deallocate_on_miss(cache, stream, checked, pointer, bytes);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
