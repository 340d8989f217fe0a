// The native half of `_checks.py`.
#pragma once

#include "frames.hpp"
#include "framework_pools.hpp"

namespace cupool::python {

/// PyTorch frees some of its own memory never, or only with the process.
inline bool is_kept_by_pytorch(const memory_fault& leak) {
  const auto is_keeper = [](const std::string& frame) { return frame.find("CUDABlas") != std::string::npos; };
  return std::any_of(leak.allocation_stack.begin(), leak.allocation_stack.end(), is_keeper);
}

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

inline void bind_checks(nb::module_& module) {
  detail::process_wide<detail::stack_reader>().interpreter = &add_python_frames;
  detail::set_expected_leaks(&is_kept_by_pytorch);

  module.def("require_checks", [](bool every_byte) { pools().require_checks(every_byte); }, unlocked{});
  module.def("requires_checks", [] { return pools().requires_checks(); });
  module.def("expect_other_streams", &detail::expect_other_streams);
  module.def("check_pool",
             [](bound_pool& pool) { return as_tuples(without_gil([&] { return pool->examine(); })); });
  module.def("check", [] {
    std::vector<memory_fault> faults;
    without_gil([&] {
      for (const memory_kind kind : {memory_kind::device, memory_kind::pinned})
        pools().for_each(kind, [&](framework_pool& pool) { pool.examine(faults); });
    });
    return as_tuples(faults);
  });
}

}  // namespace cupool::python
