// Keeping a block from any new owner that is not ordered after the work now queued on a stream.
#pragma once

#include <cupool/detail/cache/collect.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// The caller has a hold on the block, since the mutex may be released on the way.
class stream_follower {
 public:
  enum class occasion {
    use,
    free,  ///< The last stream that the block's free has to follow.
  };

  stream_follower(pool_lock& lock, block& item) noexcept : lock_{lock}, cache_{lock.cache}, item_{&item} {}

  /// `checked` says that the stream is known not to capture.
  void follow(CUstream stream, occasion why, bool checked = false) {
    if (current_context().handle != nullptr)
      return follow(checked ? identify_ordinary(stream) : identify(stream), why);
    if (is_default_stream(stream)) return follow_in_every_context(stream);
    in_context(lock_.unlocked([&] { return cache_.home.context(); }), [&] { follow(identify(stream), why); });
  }

  /// A thread with no context has not said whose default stream it means.
  void follow_in_every_context(CUstream stream) {
    const std::vector<CUcontext> contexts = lock_.unlocked(active_primary_contexts);
    for (CUcontext context : contexts) in_context(context, [&] { follow(identify(stream), occasion::use); });
    // If its context is a destroyed green one, the work that it means runs on, on none of those streams.
    CUcontext destroyed = nullptr;
    driver().context_current.checked(&destroyed);
    if (destroyed != nullptr && !contexts.empty() && current_context().handle == nullptr)
      hold_for_everything();
    hold_for_own_graph();
  }

  /// For a stream on which no event can be recorded now. The block waits for its next fence, if it has a
  /// heap.
  void follow_without_touching(CUstream stream) {
    hold_for_own_graph();
    stream_heap& presumed = cache_.heaps.presumably_of(stream);
    cache_.heaps.hold(presumed, *item_);
    heap_set::request_fence(presumed);
  }

  /// The most cautious holds, which only a wait for the whole device and the end of the known graphs will
  /// end.
  void hold_for_everything() {
    if (capture_ != nullptr) graph_set::hold(*capture_, *item_);
    hold_for_own_graph();
    cache_.heaps.hold(cache_.heaps.orphans(), *item_);
  }

  /// Runs `call` with `context` current, or as things are if that is null. A default stream means what it did
  /// in there only until the end, so the lock is flushed first.
  template <class Call>
  void in_context(CUcontext context, Call call) {
    const context_guard guard{context};
    call();
    lock_.flush();
  }

  /// If so, the caller's hold has gone with it, and the block must not be touched again.
  [[nodiscard]] bool driver_has_it() const noexcept { return item_ == nullptr; }

  /// After a failure: whether a graph may use the block, of whose end nothing will tell.
  [[nodiscard]] bool in_unwatched_capture() const noexcept { return in_unwatched_capture_; }

 private:
  /// Asked each time: the block's segment can change heaps while the mutex is released.
  [[nodiscard]] stream_heap& owner() const noexcept { return owner_of(*item_->home); }

  void hold_for_own_graph() {
    if (owner().arena != nullptr) graph_set::hold(*owner().arena, *item_);
  }

  void follow(const stream_identity& stream, occasion why) {
    if (stream.ordinary()) return follow_ordinary(lock_.heap_of(stream), why);
    if (stream.capturing() && follow_in_capture(stream)) return;
    follow_without_touching(stream.handle);  // Work from before the capture may still use the block.
  }

  /// Says whether the block is that capture's own, so that there is no earlier work to wait for.
  bool follow_in_capture(const stream_identity& stream) {
    in_unwatched_capture_ = true;
    graph_arena& arena = cache_.graphs.of(stream);
    in_unwatched_capture_ = false;
    capture_ = &arena;
    const bool own = &arena == owner().arena;
    if (!own) {
      graph_set::hold(arena, *item_);
    } else if (&cache_.graphs.lane_of(stream) != &owner() || !has_ended(stream.position)) {
      graph_set::hand_over(arena, *item_, stream.position);
    }
    capture_ = nullptr;
    return own;
  }

  void follow_ordinary(stream_heap& on, occasion why) {
    hold_for_own_graph();
    segment& home = *item_->home;
    if (why == occasion::free && can_go_to_driver(on)) {
      std::exchange(item_, nullptr)->holds = 0;
      lock_.give_back(home, &on);
    } else if (&on == &owner()) {
      const heap_lock lock{on};
      home.stamp = on.epoch();
      if (why == occasion::free && !home.transient)
        cache_.heaps.earn(on, cache_.store.rules.largest_allowance());
    } else {
      cache_.heaps.hold(on, *item_);
    }
    lock_.fence(on);
  }

  /// Whether the block is a driver allocation of its own that waits for nothing but the stream of `on`.
  bool can_go_to_driver(const stream_heap& on) noexcept {
    const segment& home = *item_->home;
    if (home.kind != segment_kind::dedicated || item_->holds != 1 || home.keeps != 0) return false;
    if (!on.stream_takes_frees()) return false;
    if (&on == &owner()) return true;
    if (under_compute_sanitizer()) return false;  // It may not see that the allocation came first.
    cache_.heaps.poll(owner());
    return owner().has_finished_with(home);
  }

  pool_lock& lock_;
  cache_state& cache_;
  block* item_;
  graph_arena* capture_ = nullptr;  ///< An open capture that has no hold on the block yet.
  bool in_unwatched_capture_ = false;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
