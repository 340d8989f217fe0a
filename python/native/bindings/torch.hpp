// What `cupool.torch` needs beside the backend.
#pragma once

#include "framework_pools.hpp"

namespace cupool::python {

inline void bind_torch(nb::module_& module) {
  module.def("torch_engine", [] { return address_of(static_cast<engine*>(&the_torch_engine())); });

  module.def("torch_fix_graph_memory", [] { the_torch_engine().fix_graph_memory(); });
  module.def("torch_notice_ended_captures", [] { the_torch_engine().notice_ended_captures(); }, unlocked{});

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
