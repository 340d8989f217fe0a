// Putting one stream behind another.
#pragma once

#include <cupool/detail/driver/native_pool.hpp>
#include <cupool/detail/driver/stream.hpp>
#include <memory>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Makes `later` wait for the work now queued on `earlier`. Neither handle is null.
inline void order_streams(home_context& home, CUstream earlier, CUstream later) {
  require_driver_usable();
  const driver_scope scope{home};
  if (identify(later).capturing() && !identify(earlier).capturing()) {
    // The wait would invalidate the capture.
    refuse("order a capturing stream after one outside its capture", "call set_stream before the capture");
  }

  // An event can be recorded only in the context that made it.
  CUcontext context = nullptr;
  driver().stream_context.checked(earlier, &context);
  std::unique_ptr<CUevent_st, void (*)(CUevent)> event{nullptr, [](CUevent e) { driver().event_destroy(e); }};
  {
    const context_guard guard{context};
    CUevent created = nullptr;
    driver().event_create.checked(&created, CU_EVENT_DISABLE_TIMING);
    event.reset(created);
    driver().event_record.checked(created, earlier);
  }
  driver().stream_wait_event.checked(later, event.get(), 0);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
