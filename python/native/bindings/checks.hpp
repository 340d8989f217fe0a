// The native half of `_checks.py`.
#pragma once

#include "../frameworks/expected_faults.hpp"
#include "frames.hpp"
#include "framework_pools.hpp"

namespace cupool::python {

inline nb::object text_from(const std::string& bytes) {
  return nb::steal(
      PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()), "backslashreplace"));
}

/// In the order of `cupool.MemoryFault`.
inline nb::list as_tuples(const std::vector<memory_fault>& faults) {
  const auto texts_from = [](const std::vector<std::string>& stack) {
    nb::list lines;
    for (const std::string& frame : stack) lines.append(text_from(frame));
    return nb::tuple{lines};
  };
  nb::list all;
  for (const memory_fault& fault : faults) {
    const char* const kind = fault.kind == fault_kind::write_before_start ? "write_before_start"
                             : fault.kind == fault_kind::write_past_end   ? "write_past_end"
                                                                          : "write_after_free";
    all.append(nb::make_tuple(kind, address_of(fault.pointer), fault.bytes, fault.offset,
                              address_of(fault.stream), texts_from(fault.allocation_stack),
                              texts_from(fault.free_stack), text_from(fault.report())));
  }
  return all;
}

/// It is needed until the very end.
inline expected_faults& expectations() {
  static auto* const only = new expected_faults;
  return *only;
}

/// Of the frameworks' pools. It drops the GIL.
template <class Ask>
std::vector<memory_fault> from_all_checkers(Ask ask) {
  std::vector<memory_fault> all;
  const gil_released released;
  for (const memory_kind kind : {memory_kind::device, memory_kind::pinned}) {
    pools().for_each(kind, [&](framework_pool& pool) {
      for (detail::checker* checks : pool.checkers()) {
        for (memory_fault& fault : ask(*checks)) all.push_back(std::move(fault));
      }
    });
  }
  return all;
}

inline void bind_checks(nb::module_& module) {
  detail::process_wide<detail::stack_reader>().interpreter = &add_python_frames;
  detail::set_expected_faults([](const memory_fault& fault) { return expectations().covers(fault); });

  module.def("require_checks", [](bool every_byte) { pools().require_checks(every_byte); }, unlocked{});
  module.def("requires_checks", [] { return pools().requires_checks(); });
  module.def("has_had_checks", [] { return detail::observer_of_exit() != nullptr; });
  module.def("expect_other_streams", &detail::expect_other_streams);
  module.def("note_reachable", [](std::vector<std::uintptr_t> addresses) {
    expectations().note_reachable(std::move(addresses));
  });
  module.def("leak_report", [] {
    std::vector<memory_fault> groups =
        from_all_checkers([](detail::checker& checks) { return checks.live_blocks(); });
    std::stable_sort(groups.begin(), groups.end(), [](auto& a, auto& b) { return a.bytes > b.bytes; });
    std::string text;
    for (const memory_fault& group : groups) text += group.report();
    return text_from(text);
  });
  module.def("check_pool",
             [](bound_pool& pool) { return as_tuples(without_gil([&] { return pool->examine(); })); });
  module.def("check", [] {
    return as_tuples(from_all_checkers([](detail::checker& checks) { return checks.examine(); }));
  });
}

}  // namespace cupool::python
