// Putting one stream behind another.
#pragma once

#include <cupool/detail/driver/native_pool.hpp>
#include <cupool/detail/driver/stream.hpp>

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

  const unique_event event = [&] {
    // An event can be recorded only in the context that made it.
    const context_guard guard{regular_context_of(earlier).handle};
    return make_event();
  }();
  driver().event_record.checked(event.get(), earlier);
  driver().stream_wait_event.checked(later, event.get(), 0);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
