// The pool's mutex, and the driver calls that must wait until it is released.
//
// A call that queues anything on a stream blocks while that stream's launch queue is full. So does, on every
// other thread meanwhile, a call that creates or destroys a stream or an event. Queries do not, nor do the
// calls on graphs and on the stack of contexts.
//
// All this is of driver 580. Allocating and freeing on a stream count as queueing, and so does one query:
// that of the stream itself. Queueing a host function blocks as creating an event does.
#pragma once

#include <optional>
#include <type_traits>
#include <utility>

#include "budget.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Holds the mutex and notes fences to record and segments to return, which `flush` and the destructor do
/// without it. Whatever releases the mutex lets heaps change hands, so look them up again afterwards. No
/// heap's lock may be held then.
class CUPOOL_SCOPED_LOCK pool_lock {
 public:
  cache_core& cache;
  /// If not, whatever cannot go back to the source without a wait stays.
  const waiting may_wait;

  explicit pool_lock(cache_core& locked, waiting for_work = waiting::allowed) CUPOOL_ACQUIRES(the_pool_mutex)
      : cache{locked}, may_wait{for_work}, lock_{locked.mutex} {}
  pool_lock(const pool_lock&) = delete;
  pool_lock& operator=(const pool_lock&) = delete;
  ~pool_lock() CUPOOL_RELEASES() { flush(); }

  /// Flushes, then runs `call` with the mutex released.
  template <class Call>
  auto unlocked(Call call) CUPOOL_LOCKED {
    flush();
    return without_mutex(call);
  }

  /// Releases the mutex if the context is new to the pool. Two threads may then both add it, which is
  /// harmless.
  event_pool& events_of(context_ref context) CUPOOL_LOCKED {
    std::list<event_pool>& known = cache.heaps.event_pools();
    for (event_pool& events : known) {
      if (events.context().id == context.id) return events;
    }
    std::list<event_pool> added;
    unlocked([&] { added.emplace_back(context); });
    known.splice(known.end(), added);
    return known.back();
  }

  /// The heap of an eager stream that the caller was given. May release the mutex.
  stream_heap& heap_of(const stream_identity& stream) CUPOOL_LOCKED {
    flush();
    if (stream_heap* const found = cache.heaps.find(stream)) return *found;
    event_pool& events = events_of(regular_context_of(stream.handle));
    stream_heap* const opened_meanwhile = cache.heaps.find(stream);
    return opened_meanwhile != nullptr ? *opened_meanwhile : cache.heaps.open(stream, events);
  }

  /// Ends the epoch of `item` at the next flush. It must be the latest result of `heap_of`, and a default
  /// stream must still mean the same then.
  void fence(stream_heap& item) noexcept CUPOOL_LOCKED {
    use_stream_of(item);
    fence_ = fence_.value_or(timeline::purpose::progress);
  }

  /// The same for the heap of a segment that has just come from the source on its stream.
  void fence_birth(segment& fresh) noexcept CUPOOL_LOCKED {
    use_stream_of(owner_of(fresh));
    fresh.birth = via_->epoch();
    fence_ = timeline::purpose::birth;
  }

  /// Makes the stream wait for a pending fence's event before the segments that go back on it at the next
  /// flush.
  void return_behind(event_pool& events, CUevent event) CUPOOL_LOCKED {
    CUPOOL_ASSERT(awaited_.event == nullptr);
    events.lend(event);
    awaited_ = {&events, event};
  }

  /// Returns to the source a segment whose only block is withheld, and has no hold. It goes on the stream of
  /// `via`, as for `fence`, which must be ordered after every use of it. With no `via`, all uses must have
  /// ended.
  void give_back(segment& item, stream_heap* via) noexcept CUPOOL_LOCKED {
    CUPOOL_ASSERT(item.first().state == block::status::withheld && item.first().hold_count == 0);
    CUPOOL_ASSERT(!(item.from_runs() || must_finish(cache, item)) ||
                  via == nullptr);  // Unmapping follows no stream.
    cache.store.begin_return(item);
    (via != nullptr ? on_stream_ : finished_).push_back(item);
    if (via == nullptr) return;
    use_stream_of(*via);
    via->note_return();
    const bool is_logged = cache.store.guards_limit_alone() && cache.store.limit() != SIZE_MAX;
    if (is_logged) cache.returns.add(*via, {item.base, item.size});
    if (traffic_needs_fence(cache, *via, item.size) || is_logged) fence(*via);
  }

  /// Null if none can be had. May release the mutex, but does not flush.
  CUevent spare_event(event_pool& events) noexcept CUPOOL_LOCKED try {
    if (CUevent event = cache.heaps.spare_event(events)) return event;
    events.expect_refill();
    for (CUevent event : without_mutex([&] { return events.make_refill(); })) events.give(event);
    return events.spare() != 0 ? events.take() : nullptr;
  } catch (const std::bad_alloc&) {
    return nullptr;
  }

  /// Says whether it released the mutex.
  bool flush() noexcept CUPOOL_LOCKED {
    if (via_ == nullptr && finished_.empty() && cache.heaps.unreported().empty() &&
        cache.graphs.ended_scratch().empty())
      return false;
    do make_deferred_calls();
    while (via_ != nullptr);
    return true;
  }

 private:
  using segment_list = heap::idle_list;

  /// To the lock analysis, `call` holds nothing.
  template <class Call>
  std::invoke_result_t<Call> without_mutex(Call call) CUPOOL_LOCKED {
    lock_.unlock();
    const auto relock = [](std::unique_lock<pool_mutex>* lock) { lock->lock(); };
    const std::unique_ptr<std::unique_lock<pool_mutex>, decltype(relock)> on_exit{&lock_, relock};
    return call();
  }

  void use_stream_of(stream_heap& item) noexcept CUPOOL_LOCKED {
    CUPOOL_ASSERT(via_ == nullptr || via_ == &item);
    CUPOOL_ASSERT(item.role == heap_role::stream || item.role == heap_role::retired);
    via_ = &item;
  }

  CUPOOL_NOINLINE void make_deferred_calls() noexcept CUPOOL_LOCKED {
    const std::vector<pooled_event> unreported = std::exchange(cache.heaps.unreported(), {});
    std::vector<std::shared_ptr<graph_scratch>> ended_scratch =
        std::exchange(cache.graphs.ended_scratch(), {});
    stream_heap* const via = std::exchange(via_, nullptr);
    const pooled_event awaited = std::exchange(awaited_, {});
    const std::optional<timeline::purpose> why = std::exchange(fence_, std::nullopt);
    // The promise keeps the heap from being reused, so its stream and its events stay the same.
    const std::uint64_t epoch = why ? promise_fence(*via) : 0;
    if (via != nullptr && !why) via->fences.promise_nothing();
    const std::uint64_t epoch_during_calls = via != nullptr ? via->epoch() : 0;
    CUstream stream = via != nullptr ? via->stream : nullptr;
    const token_desk::tokens tokens =
        why ? cache.tokens.due(*via, epoch, cache.store.bytes()) : token_desk::tokens{};
    CUevent event = why ? spare_event(via->fences.events()) : nullptr;
    segment_list refused_on_stream, refused_finished;
    const bool returns_on_stream = !on_stream_.empty();
    const bool returns_any = returns_on_stream || !finished_.empty();
    const auto calls = [&] {
      for (const pooled_event& entry : unreported) tell_driver(entry.event);
      ended_scratch.clear();
      if (returns_on_stream && awaited.event != nullptr && !try_make_wait(stream, awaited.event))
        std::swap(on_stream_, refused_on_stream);
      if (returns_any) {
        release_all(finished_, nullptr, refused_finished);
        release_all(on_stream_, stream, refused_on_stream);
      }
      cache.tokens.leave(tokens);
      return event != nullptr && try_record_event(event, stream);
    };
    const bool recorded = without_mutex(calls);
    for (const pooled_event& entry : unreported) entry.events->give(entry.event);
    if (awaited.event != nullptr) awaited.events->end_lending(awaited.event);
    if (returns_any) {
      forget(finished_);
      forget(on_stream_);
      restore(refused_finished, nullptr);
      restore(refused_on_stream, via);
    }
    if (via == nullptr) return;

    if (!recorded) via->fences.events().give(std::exchange(event, nullptr));
    via->fences.add(event, epoch, why.value_or(timeline::purpose::progress));
    // Another thread has ended an epoch meanwhile. Its fence may lie ahead of these returns, and still count
    // for them.
    if (returns_on_stream && via->epoch() != epoch_during_calls) {
      via->note_return();
      fence(*via);
    }
    if (why && via->fences.wants_poll()) poll_fences(*via);
  }

  void release_all(segment_list& segments, CUstream stream,
                   segment_list& refused) const noexcept CUPOOL_UNLOCKED {
    for (segment& item : segments) {
      if (cache.source->release(item.span(), stream)) continue;
      segments.remove(item);
      refused.push_back(item);
    }
  }

  void forget(segment_list& returned) noexcept CUPOOL_LOCKED {
    for (segment& item : returned) {
      returned.remove(item);
      {
        stream_heap& owner = owner_of(item);
        const heap_lock lock{owner};
        owner.blocks().remove(item);
        owner.fences.forget_birth(item.birth);
      }
      cache.store.end_return(item);
    }
  }

  /// Takes back what the source has refused. It may still be in use by the stream of `via`.
  void restore(segment_list& refused, stream_heap* via) noexcept CUPOOL_LOCKED {
    for (segment& item : refused) {
      refused.remove(item);
      cache.store.cancel_return(item);
      block& only = item.first();
      add_hold(only);
      try {
        if (via != nullptr) cache.heaps.hold(*via, only);
        drop_hold(only);
      } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): it stays withheld, which is safe.
      }
    }
  }

  std::unique_lock<pool_mutex> lock_;
  stream_heap* via_ = nullptr;  ///< The heap whose stream the deferred calls use.
  std::optional<timeline::purpose> fence_;
  pooled_event awaited_;
  segment_list on_stream_;  ///< To go back on the stream of `via_`.
  segment_list finished_;   ///< To go back on no stream.
};

}  // namespace detail
CUPOOL_END_NAMESPACE
