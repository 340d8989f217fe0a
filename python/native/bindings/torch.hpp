// What `cupool.torch` needs beside the backend and the plug-in's hooks.
#pragma once

#include "plugin_hooks.hpp"

namespace cupool::python {

inline void bind_torch(nb::module_& module) {
  module.def("torch_engine", [] { return address_of(&the_torch_engine()); });

  module.def("torch_fix_graph_memory", [] { the_torch_engine().fix_graph_memory(); });
  module.def("torch_notice_ended_captures", [] { the_torch_engine().notice_ended_captures(); }, unlocked{});

  // By the name of PyTorch's setter. It ignores in silence whatever has no hook.
  module.def("torch_hooks", [] {
    const auto address = [](auto* hook) { return reinterpret_cast<std::uintptr_t>(hook); };
    nb::dict hooks;
    hooks["set_record_stream_fn"] = address(cupool_torch_record_stream);
    hooks["set_reset_fn"] = address(cupool_torch_empty_cache);
    hooks["set_memory_fraction_fn"] = address(cupool_torch_set_memory_fraction);
    hooks["set_begin_allocate_to_pool"] = address(cupool_torch_begin_capture);
    hooks["set_end_allocate_to_pool_fn"] = address(cupool_torch_end_capture);
    hooks["set_release_pool"] = address(cupool_torch_graph_destroyed);
    return hooks;
  });
  module.def("torch_capture_failed", [](int device) {
    if (framework_pool* const pool = pools().find(memory_kind::device, device))
      pool->graphs().end_failed_capture();
  });

  // For a receiver of tensors that does not run the backend.
  using mapping = ending_unlocked<std::shared_ptr<void>>;
  nb::class_<mapping>(module, "SharedPages")
      .def("__init__",
           [](mapping* self, const nb::bytes& handle, int device) {
             const std::vector<char> bytes{handle.c_str(), handle.c_str() + handle.size()};
             new (self) mapping{without_gil([&] { return the_torch_engine().open_shared(bytes, device); })};
           })
      .def_prop_ro("address", [](mapping& self) { return address_of(self->get()); });
}

}  // namespace cupool::python
