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
    const nb::object errors = nb::steal(PyImport_ImportModule("cupool._errors"));
    const char* const message =
        "cupool: an allocation did not fit on the GPU, and has overflowed into host memory, which is "
        "much slower; host_bytes in the statistics says how much is there. This is said once.";
    return errors.is_valid() &&
                   nb::steal(PyObject_CallMethod(errors.ptr(), "warn", "si", message, 1)).is_valid()
               ? 0
               : -1;
  };
  if (Py_AddPendingCall(warn, nullptr) != 0) has_warned = false;
}

}  // namespace cupool::python
