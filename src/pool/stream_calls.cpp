// The driver calls behind a buffer's own methods.

#include <cupool/detail/adapters/stream_calls.hpp>

#include "../driver/event.hpp"
#include "../driver/stream.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// What a thread that has no context must borrow. Null for any other.
inline CUcontext context_to_borrow(CUstream stream, int device) {
  load_driver();
  if (current_context().handle != nullptr) return nullptr;
  const relaxed_capture relaxed;
  return is_default_stream(stream) ? retain_primary_context(device) : regular_context_of(stream).handle;
}

void order_streams(CUstream earlier, CUstream later, int device) {
  const context_scope scope{context_to_borrow(is_default_stream(later) ? later : earlier, device)};
  if (identify(later).capturing() && !identify(earlier).capturing()) {
    // The wait would invalidate the capture.
    refuse("order a capturing stream after one outside its capture", "call set_stream before the capture");
  }
  make_wait(later, event_after(earlier).get());
}

void copy_in_order(CUstream stream, void* to, const void* from, std::size_t bytes, int device) {
  const context_scope scope{context_to_borrow(stream, device)};
  copy_on(stream, reinterpret_cast<std::uintptr_t>(to), reinterpret_cast<std::uintptr_t>(from), bytes);
}

void require_eager(CUstream stream, const char* action, int device) {
  const context_scope scope{context_to_borrow(stream, device)};
  if (!identify(stream).eager()) refuse(action, "the stream is being captured");
}

void wait_for_stream(CUstream stream, int device) {
  const context_scope scope{context_to_borrow(stream, device)};
  synchronize(stream);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
