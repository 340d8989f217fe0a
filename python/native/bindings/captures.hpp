// The graph captures that can be seen. The driver does not list them.
//
// Destructors ask, so no Python code may run here: it would swallow a Ctrl-C, and could end a daemon thread.
#pragma once

#include "../buffers/work_order.hpp"
#include "interpreter.hpp"

namespace cupool::python {

inline bool is_capturing_created_stream(std::uintptr_t handle) noexcept {
  return !detail::is_default_stream(stream_at(handle)) && detail::is_capturing(stream_at(handle)) == true;
}

/// False if the framework is not loaded, is still being imported, or cannot use CUDA.
template <class Ask>
bool ask_framework(const char* name, Ask ask) try {
  const nb::handle framework = PyDict_GetItemString(PyImport_GetModuleDict(), name);
  return framework.is_valid() && ask(nb::borrow(framework));
} catch (const nb::python_error&) {
  return false;
}

/// On this thread's current stream, or on the one that `torch.cuda.graph` uses.
inline bool pytorch_captures(const nb::object& torch) {
  const nb::object cuda = torch.attr("cuda");
  if (!nb::bool_{cuda.attr("_initialized")}) return false;
  const nb::object usual = cuda.attr("graph").attr("default_capture_stream");
  return nb::bool_{torch.attr("_C").attr("_cuda_isCurrentStreamCapturing")()} ||
         (!usual.is_none() &&
          is_capturing_created_stream(nb::cast<std::uintptr_t>(usual.attr("cuda_stream"))));
}

inline bool cupy_captures(const nb::object& cupy) {
  const nb::object stream = cupy.attr("cuda").attr("get_current_stream")();
  return is_capturing_created_stream(nb::cast<std::uintptr_t>(stream.attr("ptr")));
}

/// Whether `work_order::latest` would invalidate one: of the buffer's stream, a blocking one or a
/// framework's.
inline bool would_break_capture(const work_order& streams, heeded_by waiter) {
  return streams.has_other_users(waiter) &&
         (is_in_capture(streams.own) || is_in_capture({CU_STREAM_LEGACY, streams.own.device()}) ||
          ask_framework("torch", pytorch_captures) || ask_framework("cupy", cupy_captures));
}

}  // namespace cupool::python
