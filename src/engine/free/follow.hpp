// Keeping a block from any new owner that is not ordered after the work now queued on a stream.
#pragma once

#include "../core/collect.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// A stream as the user gave it.
struct given_stream {
  CUstream handle;
  bool known_eager = false;  ///< Spares a question to the driver.
};

/// The caller has a hold on the block, since the mutex may be released on the way. The block can then change
/// heaps.
class stream_follower {
 public:
  stream_follower(pool_lock& lock, block& item) noexcept : lock_{lock}, cache_{lock.cache}, item_{item} {
    CUPOOL_ASSERT(item.hold_count != 0);
  }

  void follow(CUstream stream) CUPOOL_LOCKED {
    follow({stream}, [&](stream_heap& on) CUPOOL_LOCKED { follow_eager(on); });
  }

  /// If the stream is one eager stream, this leaves the last step to `finish`, which gets its heap.
  template <class Finish>
  void follow(given_stream stream, Finish finish) CUPOOL_LOCKED {
    if (current_context().handle != nullptr) {
      return follow_identified(stream.known_eager ? identify_eager(stream.handle) : identify(stream.handle),
                               finish);
    }
    if (is_default_stream(stream.handle)) return follow_in_every_context(stream.handle);
    CUcontext context = lock_.unlocked([&] { return cache_.source->service.context(); });
    in_context(context, [&]() CUPOOL_LOCKED { follow_identified(identify(stream.handle), finish); });
  }

  /// A stamp is enough on the block's own stream. On any other it needs a hold, for which the ledger counts
  /// `held_bytes`.
  void follow_eager(stream_heap& on, std::size_t held_bytes = 0) CUPOOL_LOCKED {
    if (&on == &owner_of(item_)) {
      const heap_lock lock{on};
      on.blocks().stamp(item_);
    } else {
      cache_.heaps.hold(on, item_, held_bytes);
    }
    lock_.fence(on);
  }

  /// A thread with no context has not said whose default stream it means.
  void follow_in_every_context(CUstream stream) CUPOOL_LOCKED {
    const std::vector<CUcontext> contexts = lock_.unlocked([] { return active_primary_contexts(); });
    for (CUcontext context : contexts) {
      in_context(context, [&]() CUPOOL_LOCKED {
        follow_identified(identify(stream), [&](stream_heap& on) CUPOOL_LOCKED { follow_eager(on); });
      });
    }
    // If its context is a destroyed green one, the work that it means runs on, on none of those streams.
    if (!contexts.empty() && current_context_is_destroyed()) hold_for_everything();
    hold_for_own_graph();
  }

  /// For a stream on which no event can be recorded now. The block waits for its next fence, if it has a
  /// heap.
  void follow_without_touching(CUstream stream) CUPOOL_LOCKED {
    hold_for_own_graph();
    stream_heap& presumed = cache_.heaps.presumably_of(stream);
    cache_.heaps.hold(presumed, item_);
    request_fence(presumed);
  }

  /// The most cautious holds, which only a wait for the whole device and the end of the known graphs will
  /// drop.
  void hold_for_everything() CUPOOL_LOCKED {
    if (capture_ != nullptr) graph_set::hold(*capture_, item_);
    hold_for_own_graph();
    cache_.heaps.hold(cache_.heaps.commons(), item_);
  }

  /// If the block comes from a capture, a later launch of that graph uses it again.
  void hold_for_own_graph() CUPOOL_LOCKED {
    if (graph_memory* const graph = owner_of(item_).graph) graph_set::hold(*graph, item_);
  }

  /// Runs `call` with `context` current, or as things are if that is null. A default stream means what it did
  /// in there only until the end, so the lock is flushed first.
  template <class Call>
  void in_context(CUcontext context, Call call) CUPOOL_LOCKED {
    const context_guard guard{context};
    call();
    lock_.flush();
  }

  /// After a failure: whether a graph may use the block, of whose end nothing will tell.
  [[nodiscard]] bool in_unwatched_capture() const noexcept { return in_unwatched_capture_; }

 private:
  template <class Finish>
  void follow_identified(const stream_identity& stream, Finish finish) CUPOOL_LOCKED {
    if (stream.eager()) {
      stream_heap& on = lock_.heap_of(stream);
      hold_for_own_graph();
      return finish(on);
    }
    if (stream.capturing() && follow_in_capture(stream)) return;
    // Work from before the capture may still use the block, so a wait for the device must know its context.
    lock_.events_of(regular_context_of_capturing(stream.handle));
    follow_without_touching(stream.handle);
  }

  /// Says whether the block is that capture's own, so that there is no earlier work to wait for.
  bool follow_in_capture(const stream_identity& stream) CUPOOL_LOCKED {
    in_unwatched_capture_ = true;
    graph_memory& graph = cache_.graphs.of(stream);
    in_unwatched_capture_ = false;
    capture_ = &graph;
    const bool own = &graph == owner_of(item_).graph;
    if (!own) {
      graph_set::hold(graph, item_);
    } else if (&cache_.graphs.lane_of(stream) != &owner_of(item_) || !has_ended(stream.position)) {
      graph_set::hand_over(graph, item_, stream.position);
    } else if (graph.scratch) {
      graph_set::accept_handovers(owner_of(item_), stream);  // The group can have only what has no hold.
    }
    capture_ = nullptr;
    return own;
  }

  pool_lock& lock_;
  cache_core& cache_;
  block& item_;
  graph_memory* capture_ = nullptr;  ///< An open capture that has no hold on the block yet.
  bool in_unwatched_capture_ = false;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
