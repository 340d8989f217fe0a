// The base of `Buffer`, which Python before 3.12 cannot give the buffer protocol itself.
#pragma once

#include "interpreter.hpp"

namespace cupool::python {

// The protocol joined the stable ABI in 3.11, unchanged, so the headers hide it from a module for 3.10. These
// are its two slots, and the first fields of `Py_buffer`.
inline constexpr int get_buffer_slot = 1, release_buffer_slot = 2;
struct buffer_view {
  void* data;
  PyObject* owner;
};

inline int export_host_view(PyObject* self, buffer_view* view, int flags) noexcept {
  view->owner = nullptr;
  const nb::object memory = nb::steal(PyObject_CallMethod(self, "_host_view", "i", flags));
  if (!memory.is_valid()) return -1;
  void* const get = PyType_GetSlot(Py_TYPE(memory.ptr()), get_buffer_slot);
  return reinterpret_cast<decltype(&export_host_view)>(get)(memory.ptr(), view, flags);
}

inline nb::object make_exporter_type() {
  // It is never called. Without it, NumPy would keep the buffer and not the view.
  const auto release = +[](PyObject*, buffer_view*) {};
  PyType_Slot slots[]{{get_buffer_slot, reinterpret_cast<void*>(export_host_view)},
                      {release_buffer_slot, reinterpret_cast<void*>(release)},
                      {0, nullptr}};
  PyType_Spec spec{"cupool._native.Exporter", sizeof(PyObject), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                   slots};
  return nb::steal(PyType_FromSpec(&spec));
}

}  // namespace cupool::python
