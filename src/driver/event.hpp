// Events.
#pragma once

#include <memory>

#include "context.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// An event of the current context, or null.
inline CUevent try_create_event() noexcept CUPOOL_UNLOCKED {
  CUevent event = nullptr;
  return driver().event_create(&event, CU_EVENT_DISABLE_TIMING) == CUDA_SUCCESS ? event : nullptr;
}

inline void destroy_event(CUevent event) noexcept CUPOOL_UNLOCKED { driver().event_destroy(event); }

struct event_deleter {
  void operator()(CUevent event) const noexcept { destroy_event(event); }
};
using unique_event = std::unique_ptr<CUevent_st, event_deleter>;

/// An event of the current context.
inline unique_event make_event() CUPOOL_UNLOCKED {
  CUevent event = nullptr;
  driver().event_create.or_throw(&event, CU_EVENT_DISABLE_TIMING);
  return unique_event{event};
}

/// The event must be of the stream's regular context.
inline void record_event(CUevent event, CUstream stream) CUPOOL_UNLOCKED {
  driver().event_record.or_throw(event, stream);
}

/// An event behind the work now queued on `stream`, whichever context that is in.
inline unique_event event_after(CUstream stream) CUPOOL_UNLOCKED {
  unique_event event = [&] {
    const context_guard guard{regular_context_of(stream).handle};
    return make_event();
  }();
  record_event(event.get(), stream);
  return event;
}

/// Puts `event` behind all work in the current context, which must be a regular one. That includes the work
/// of its destroyed streams and green contexts. Fails if the context has an open capture, and invalidates
/// that.
inline void record_after_everything(CUevent event) CUPOOL_UNLOCKED {
  driver().context_record_event.or_throw(current_context().handle, event);
}

inline unique_event event_after_everything() CUPOOL_UNLOCKED {
  unique_event event = make_event();
  record_after_everything(event.get());
  return event;
}

inline bool try_record_event(CUevent event, CUstream stream) noexcept CUPOOL_UNLOCKED {
  return driver().event_record(event, stream) == CUDA_SUCCESS;
}

inline void make_wait(CUstream stream, CUevent event) CUPOOL_UNLOCKED {
  driver().stream_wait_event.or_throw(stream, event, 0);
}

inline bool try_make_wait(CUstream stream, CUevent event) noexcept CUPOOL_UNLOCKED {
  return driver().stream_wait_event(stream, event, 0) == CUDA_SUCCESS;
}

/// Success, CUDA_ERROR_NOT_READY, or a failure for `throw_query_failure`. Never blocks.
inline CUresult query_event(CUevent event) noexcept { return driver().event_query(event); }

[[noreturn]] inline void throw_query_failure(CUresult result) {
  throw_cuda_error(result, driver().event_query.symbol);
}

/// Synchronises on an event that has completed. Neither a trim nor compute-sanitizer takes a query's word
/// that work has ended. It can block, because it also makes pools release what they hold above their
/// thresholds.
inline void tell_driver(CUevent completed) noexcept {
  const relaxed_capture relaxed;
  if (driver().event_synchronize(completed) != CUDA_SUCCESS) driver().event_synchronize(completed);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
