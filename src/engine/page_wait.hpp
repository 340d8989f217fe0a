// Letting the GPU catch up, in place of growing.
//
// The driver's pool passes freed memory to any stream that the program orders after the free. Pages cannot
// see that order, so the CPU waits for the free itself. If the asking stream runs out of work first, it was
// not ordered after it, and the driver's pool would have grown too. So no stream is left idle for long.
#pragma once

#include "attempt.hpp"
#include "context_fence.hpp"
#include "page_release.hpp"
#include "wait.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Freed memory on pages that will come within a heap's reach when some fences complete.
struct pending_pages {
  std::size_t bytes = 0;
  std::vector<heap_epoch> fences;  ///< For each heap, its next epoch to complete.
};

inline pending_pages find_pending_pages(cache_state& cache, const stream_heap* asking) CUPOOL_LOCKED {
  pending_pages found;
  for (stream_heap& item : cache.heaps.all()) {
    const auto note = [&](std::size_t bytes, timeline_of_heap line) CUPOOL_LOCKED {
      found.bytes += bytes;
      if (bytes != 0) found.fences.push_back({&item, (item.*line).completed() + 1, line});
    };
    std::size_t held_bytes = 0;
    for (const stream_heap::hold& hold : item.holds) {
      if (hold.epoch > item.fences.fenced()) break;
      const block& held = *hold.item;
      if (held.state == block::status::withheld && held.parent->from_runs()) held_bytes += held.size;
    }
    note(held_bytes, &stream_heap::fences);
    note(free_bytes_between(item, item.finished_epoch(), item.stamp_fences().fenced(), asking),
         item.is_loose ? &stream_heap::context_fences : &stream_heap::fences);
  }
  return found;
}

/// Polls them all, and says whether any has completed. One whose record has failed counts too.
inline bool any_completed(const std::vector<heap_epoch>& fences) noexcept CUPOOL_LOCKED {
  bool any = false;
  for (const heap_epoch& fence : fences) {
    const bool failed = poll_fences(*fence.heap) != CUDA_SUCCESS || fence.fences().fenced() < fence.epoch;
    any = any || failed || fence.fences().completed() >= fence.epoch;
  }
  return any;
}

/// The waits of one allocation on an eager stream, which together are bounded in time.
class page_wait {
 public:
  enum class outcome {
    progress,  ///< Some memory may have finished. The mutex may have been released.
    pointless,
    stalled,  ///< The GPU is too far behind, or waits for the CPU.
  };

  explicit page_wait(attempt& current) noexcept : attempt_{current} {}

  /// `home` is the heap whose runs serve the request.
  outcome wait(const stream_heap& home) CUPOOL_LOCKED {
    if (attempt_.eager_heap() == nullptr || has_caught_up_) return outcome::pointless;
    stream_heap& own = attempt_.own_heap();
    poll_fences(own);
    if (own.fences.completed() < own.stalled_until) return outcome::stalled;
    const pending_pages pending = find_pending_pages(attempt_.cache, &home);
    if (pending.bytes <= budget(attempt_.cache) / overdraft_divisor) return outcome::pointless;

    const profiler_range range{"wait for streams"};
    if (end_of_queue_.empty()) {
      end_of_queue_.push_back({&own, own.epoch()});
      attempt_.lock.fence(own);
      attempt_.flush();
    }
    for (; pauses_ < pauses_for_pages; ++pauses_) {
      // In this order, so that whatever the stream has waited for is seen to have ended.
      has_caught_up_ = any_completed(end_of_queue_);
      if (any_completed(pending.fences) || has_caught_up_) return ++pauses_, outcome::progress;
      attempt_.unlocked([] { pause_for_gpu(); });
    }
    end_of_queue_[0].heap->stalled_until = end_of_queue_[0].epoch;
    return outcome::stalled;
  }

 private:
  attempt& attempt_;
  std::vector<heap_epoch> end_of_queue_;
  bool has_caught_up_ = false;
  int pauses_ = 0;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
