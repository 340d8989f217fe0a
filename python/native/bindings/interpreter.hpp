// The GIL, signals, exceptions and addresses, as every binding needs them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cupool/errors.hpp>
#include <cupool/ipc/error.hpp>
#include <optional>
#include <system_error>

namespace cupool::python {

namespace nb = nanobind;

/// At exit, Python before 3.14 ends a daemon thread that asks for the GIL by unwinding it, which would abort
/// the process.
template <class Take>
auto take_gil_or_halt(Take take) noexcept {
  try {
    return take();
  } catch (...) {
    for (;;) ::pause();
  }
}

class gil_released {
 public:
  gil_released() = default;
  gil_released(const gil_released&) = delete;
  gil_released& operator=(const gil_released&) = delete;
  ~gil_released() {
    take_gil_or_halt([&] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* const state_ = PyEval_SaveThread();
};

/// The thread may have it already.
class gil_taken {
 public:
  gil_taken() = default;
  gil_taken(const gil_taken&) = delete;
  gil_taken& operator=(const gil_taken&) = delete;
  ~gil_taken() { PyGILState_Release(state_); }

 private:
  const PyGILState_STATE state_ = take_gil_or_halt([] { return PyGILState_Ensure(); });
};

/// For a binding that touches no Python object.
using unlocked = nb::call_guard<gil_released>;

/// See blocking.hpp.
inline constexpr auto without_gil = [](auto&& work) -> decltype(auto) {
  const gil_released released;
  return work();
};

/// For a value whose destructor can block.
template <class T>
class ending_unlocked {
 public:
  explicit ending_unlocked(T value) : value_{std::move(value)} {}
  ending_unlocked(const ending_unlocked&) = delete;
  ending_unlocked& operator=(const ending_unlocked&) = delete;
  ~ending_unlocked() {
    without_gil([&] { value_.reset(); });
  }

  T& operator*() noexcept { return *value_; }
  T* operator->() noexcept { return &*value_; }

 private:
  std::optional<T> value_;
};

/// Lets Ctrl-C end a wait that is outside the GIL.
inline void handle_signals() {
  if (::syscall(SYS_gettid) != ::getpid()) return;  // glibc has gettid only from 2.30.
  const nb::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw nb::python_error{};
}

/// Objects then go in any order, so a stream may be gone before the memory that keeps it.
inline bool is_finalizing() noexcept { return Py_IsInitialized() == 0; }

inline CUstream stream_at(std::uintptr_t handle) noexcept { return reinterpret_cast<CUstream>(handle); }

inline std::string_view view_of(const nb::bytes& bytes) noexcept { return {bytes.c_str(), bytes.size()}; }
inline nb::bytes copy_of(std::string_view bytes) { return nb::bytes{bytes.data(), bytes.size()}; }

/// A message can hold a path, and so any bytes.
inline nb::object text_of(const std::exception& failure) {
  return nb::steal(PyUnicode_DecodeFSDefault(failure.what()));
}

/// Sets the error that `maker` gives, unless a signal handler raises one first.
template <class... Arguments>
void raise_from(const char* module, const char* maker, const Arguments&... arguments) try {
  const nb::object error = nb::module_::import_(module).attr(maker)(arguments...);
  PyErr_SetObject(error.type().ptr(), error.ptr());
} catch (nb::python_error& earlier) {
  earlier.restore();
}

inline void raise_as_python_errors() {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const out_of_memory& failure) {
      raise_from("cupool._errors", "OutOfMemoryError", text_of(failure));
    } catch (const cuda_error& failure) {
      raise_from("cupool._errors", "CudaError", text_of(failure), static_cast<int>(failure.code()));
    } catch (const ipc::error& failure) {
      raise_from("cupool._errors", "sharing_error", text_of(failure), static_cast<int>(failure.code()));
    } catch (const std::invalid_argument& failure) {
      raise_from("builtins", "ValueError", text_of(failure));
    } catch (const std::system_error& failure) {
      raise_from("builtins", "OSError", failure.code().value(), text_of(failure));
    }
  });
}

}  // namespace cupool::python
