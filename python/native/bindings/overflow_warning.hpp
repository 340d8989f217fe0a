// The one warning that a process gets when it first uses host pages.
#pragma once

#include <atomic>

#include "interpreter.hpp"

namespace cupool::python {

/// Any thread can overflow, with or without the GIL, so the main thread warns at its next chance.
inline void warn_of_overflow() noexcept {
  static std::atomic<bool> has_warned{false};
  if (is_finalizing() || has_warned.exchange(true)) return;
  const auto warn = [](void* /*unused*/) {
    return PyErr_WarnEx(
        PyExc_RuntimeWarning,
        "cupool: an allocation did not fit on the GPU, and has overflowed into host memory, which is "
        "much slower; host_bytes in the statistics says how much is there. This is said once.",
        1);
  };
  if (Py_AddPendingCall(warn, nullptr) != 0) has_warned = false;
}

}  // namespace cupool::python
