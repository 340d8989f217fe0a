// Python's frames, for the stacks that checks take.
#pragma once

#include <frameobject.h>

#include <src/checks/stack.hpp>
#include <unordered_map>

#include "interpreter.hpp"

namespace cupool::python {

/// Needs the GIL. It keeps each code object that it has seen, but no frame, which would keep that one's
/// tensors.
class frame_reader {
 public:
  void read(detail::call_stack::interpreted_frames& lines) {
    nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    for (const char*& line : lines) {
      if (!frame.is_valid()) return;
      auto* const raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
      line = line_of(raw);
      frame = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
    }
  }

 private:
  struct known_code {
    nb::object code;
    std::unordered_map<int, std::string> lines;  ///< By instruction, which is quicker to ask for.
  };

  static int instruction_of(PyFrameObject* frame) noexcept {
#if PY_VERSION_HEX >= 0x030b0000
    return PyFrame_GetLasti(frame);
#else
    return frame->f_lasti;
#endif
  }

  /// A path can hold any bytes.
  static std::string text_in(const nb::object& code, const char* name) {
    const nb::object bytes =
        nb::steal(PyUnicode_AsEncodedString(code.attr(name).ptr(), "utf-8", "backslashreplace"));
    return bytes.is_valid() ? std::string{view_of(nb::borrow<nb::bytes>(bytes))} : "??";
  }

  const char* line_of(PyFrameObject* frame) {
    const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    known_code& known = known_[code.ptr()];
    if (!known.code.is_valid()) known.code = code;
    const int instruction = instruction_of(frame);
    if (const auto found = known.lines.find(instruction); found != known.lines.end())
      return found->second.c_str();
    std::string line = text_in(code, "co_name") + " (" + text_in(code, "co_filename") + ":" +
                       std::to_string(PyFrame_GetLineNumber(frame)) + ")";
    return known.lines.emplace(instruction, std::move(line)).first->second.c_str();
  }

  std::unordered_map<PyObject*, known_code> known_;
};

/// Takes the GIL, unless Python does not know the thread.
inline void add_python_frames(detail::call_stack::interpreted_frames& lines) noexcept {
  if (is_finalizing() || PyGILState_GetThisThreadState() == nullptr) return;
  const gil_taken locked;
  try {
    static auto* const reader = new frame_reader;
    const nb::error_scope unwinding;
    reader->read(lines);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the stack is only shorter.
  }
}

}  // namespace cupool::python
