// The pool's mutex, and the driver calls that must wait until it is released.
//
// A call that queues anything on a stream blocks while that stream's launch queue is full. So does, on every
// other thread meanwhile, a call that creates or destroys a stream or an event. Queries do not, nor do the
// calls on graphs and on the stack of contexts.
#pragma once

#include <cupool/detail/cache/state.hpp>
#include <utility>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Holds the mutex and collects errands, which `flush` and the destructor run without it. Whatever releases
/// the mutex lets heaps change hands, so look them up again afterwards. No heap's lock may be held then.
class pool_lock {
 public:
  cache_state& cache;

  explicit pool_lock(cache_state& locked) : cache{locked}, lock_{locked.mutex} {}
  pool_lock(const pool_lock&) = delete;
  pool_lock& operator=(const pool_lock&) = delete;
  ~pool_lock() { flush(); }

  /// Flushes, then runs `call` with the mutex released.
  template <class Call>
  auto unlocked(Call call) {
    flush();
    const release_scope released{lock_};
    return call();
  }

  /// Releases the mutex if the context is new to the pool. Two threads may then both add it, which is
  /// harmless.
  event_pool& events_of(context_ref context) {
    std::list<event_pool>& known = cache.heaps.contexts();
    for (event_pool& events : known) {
      if (events.context().id == context.id) return events;
    }
    std::list<event_pool> added;
    unlocked([&] { added.emplace_back(context); });
    known.splice(known.end(), added);
    return known.back();
  }

  /// The heap of an ordinary stream that the caller was given. May release the mutex.
  stream_heap& heap_of(const stream_identity& stream) {
    flush();
    if (stream_heap* const found = cache.heaps.find(stream)) return *found;
    event_pool& events = events_of(regular_context_of(stream.handle));
    stream_heap* const opened_meanwhile = cache.heaps.find(stream);
    return opened_meanwhile != nullptr ? *opened_meanwhile : cache.heaps.open(stream, events);
  }

  /// Ends the epoch of `item` at the next flush. It must be the latest result of `heap_of`, and a default
  /// stream must still mean the same then.
  void fence(stream_heap& item) noexcept { fenced_ = &item; }

  /// Returns to the driver a segment whose only block is held, by nothing. It goes on the stream of `via`, as
  /// for `fence`, which must be ordered after every use of it. With no `via`, all uses must have ended.
  void give_back(segment& item, stream_heap* via) noexcept {
    cache.store.begin_return(item);
    (via != nullptr ? on_stream_ : on_service_stream_).push_back(item);
    if (via == nullptr) return;
    // The fence lets a trim or an exhausted pool tell when the driver really has the memory.
    via->note_driver_free();
    fence(*via);
  }

  /// Says whether it released the mutex.
  bool flush() noexcept {
    if (fenced_ == nullptr && on_service_stream_.empty() && cache.heaps.passed().empty()) return false;
    do run_errands();
    while (fenced_ != nullptr);
    return true;
  }

 private:
  using segment_list = heap::idle_list;

  struct release_scope {
    explicit release_scope(std::unique_lock<pool_mutex>& held) noexcept : lock{held} { lock.unlock(); }
    release_scope(const release_scope&) = delete;
    ~release_scope() { lock.lock(); }

    std::unique_lock<pool_mutex>& lock;
  };

  CUPOOL_NOINLINE void run_errands() noexcept {
    const std::vector<heap_set::passed_event> passed = std::exchange(cache.heaps.passed(), {});
    stream_heap* const via = std::exchange(fenced_, nullptr);
    // The promise keeps the heap from being reused, so its stream and its events stay the same.
    const std::uint64_t epoch = via != nullptr ? heap_set::promise_fence(*via) : 0;
    CUevent event = via != nullptr ? spare_event(via->fences.events()) : nullptr;
    segment_list refused_on_stream, refused_on_service_stream;
    const bool frees_on_stream = !on_stream_.empty();
    bool recorded = false;
    {
      const release_scope released{lock_};
      for (const heap_set::passed_event& entry : passed) tell_driver(entry.event);
      if (!on_service_stream_.empty()) free_on_service_stream(refused_on_service_stream);
      if (frees_on_stream) free_all(on_stream_, via->stream, refused_on_stream);
      recorded = event != nullptr && driver().event_record(event, via->stream) == CUDA_SUCCESS;
    }
    for (const heap_set::passed_event& entry : passed) entry.events->give(entry.event);
    forget(on_service_stream_);
    forget(on_stream_);
    restore(refused_on_service_stream, nullptr);
    if (via == nullptr) return;

    restore(refused_on_stream, via);
    if (!recorded) via->fences.events().give(std::exchange(event, nullptr));
    via->fences.add(event, epoch);
    // Another thread has ended an epoch meanwhile. Its fence may lie ahead of these frees, and still count
    // for them.
    if (frees_on_stream && via->epoch() != epoch + 1) {
      via->note_driver_free();
      fence(*via);
    }
    if (via->fences.wants_poll()) cache.heaps.poll(*via);
  }

  /// Null if none can be had.
  CUevent spare_event(event_pool& events) noexcept try {
    if (CUevent event = cache.heaps.spare_event(events)) return event;
    events.expect_batch();
    const auto made = [&] {
      const release_scope released{lock_};
      return events.make_batch();
    }();
    for (CUevent event : made) events.give(event);
    return events.spare() != 0 ? events.take() : nullptr;
  } catch (const std::bad_alloc&) {
    return nullptr;
  }

  void free_on_service_stream(segment_list& refused) noexcept try {
    const driver_scope scope{cache.home};
    free_all(on_service_stream_, cache.home.service_stream(), refused);
  } catch (...) {
    std::swap(refused, on_service_stream_);
  }

  static void free_all(segment_list& segments, CUstream stream, segment_list& refused) noexcept {
    const relaxed_capture relaxed;
    for (segment& item : segments) {
      if (driver().pool_free(item.base, stream) == CUDA_SUCCESS) continue;
      segments.remove(item);
      refused.push_back(item);
    }
  }

  void forget(segment_list& freed) noexcept {
    for (segment& item : freed) {
      freed.remove(item);
      {
        stream_heap& owner = owner_of(item);
        const heap_lock lock{owner};
        owner.remove(item);
      }
      cache.store.end_return(item);
    }
  }

  /// Takes back what the driver has refused. It may still be in use by the stream of `via`.
  void restore(segment_list& refused, stream_heap* via) noexcept {
    for (segment& item : refused) {
      refused.remove(item);
      cache.store.cancel_return(item);
      block& whole = item.first();
      ++whole.holds;
      try {
        if (via != nullptr) cache.heaps.hold(*via, whole);
        heap_set::drop_hold(whole);
      } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): it stays held, which is safe.
      }
    }
  }

  std::unique_lock<pool_mutex> lock_;
  stream_heap* fenced_ = nullptr;
  segment_list on_stream_;  ///< That of `fenced_`.
  segment_list on_service_stream_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
