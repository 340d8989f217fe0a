// Python's frames, for the stacks that checks take.
#pragma once

#include <map>
#include <src/checks/stack.hpp>

#include "../frameworks/blocking.hpp"
#include "interpreter.hpp"

namespace cupool::python {

/// Needs the GIL. It keeps each code object that it has seen, but no frame, which would keep that one's
/// tensors.
class frame_reader {
 public:
  void read(detail::call_stack::interpreted_frames& lines) {
    nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    for (const char*& line : lines) {
      if (!frame.is_valid() || frame.is_none()) return;
      line = line_of(frame);
      frame = nb::getattr(frame, caller_name_);
    }
  }

 private:
  /// A code object and an instruction, which is quicker to ask for than a line.
  using place = std::pair<PyObject*, std::size_t>;

  struct known_line {
    nb::object code;
    std::string text;
  };

  static constexpr unsigned recent_bits = 12;

  /// A path can hold any bytes.
  static std::string text_in(const nb::object& code, const char* name) {
    const nb::object bytes =
        nb::steal(PyUnicode_AsEncodedString(code.attr(name).ptr(), "utf-8", "backslashreplace"));
    return bytes.is_valid() ? std::string{view_of(nb::borrow<nb::bytes>(bytes))} : "??";
  }

  const char* line_of(nb::handle object) {
    auto* const frame = reinterpret_cast<PyFrameObject*>(object.ptr());
    const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    const place wanted{code.ptr(), nb::cast<int>(nb::getattr(object, instruction_name_))};
    const std::size_t hash = (address_of(wanted.first) + wanted.second) * detail::fibonacci_hash;
    auto& [recent, text] = recent_[hash >> (64 - recent_bits)];
    if (recent != wanted) {
      text = look_up(wanted, code, frame);
      recent = wanted;
    }
    return text;
  }

  const char* look_up(const place& wanted, const nb::object& code, PyFrameObject* frame) {
    if (const auto found = lines_.find(wanted); found != lines_.end()) return found->second.text.c_str();
    known_line made{code, text_in(code, "co_name") + " (" + text_in(code, "co_filename") + ":" +
                              std::to_string(PyFrame_GetLineNumber(frame)) + ")"};
    return lines_.emplace(wanted, std::move(made)).first->second.text.c_str();
  }

  // The stable ABI has no function for either.
  nb::object caller_name_ = nb::steal(PyUnicode_InternFromString("f_back"));
  nb::object instruction_name_ = nb::steal(PyUnicode_InternFromString("f_lasti"));
  std::map<place, known_line> lines_;
  std::array<std::pair<place, const char*>, std::size_t{1} << recent_bits> recent_{};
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
