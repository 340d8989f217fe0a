// The native half of `_buffer.py`.
#pragma once

#include <nanobind/ndarray.h>

#include "bound_block.hpp"
#include "exporter.hpp"
#include "pools.hpp"

namespace cupool::python {

/// With no `handle`, the block is usable at once everywhere, and belongs to the legacy stream. Empty if
/// `allocate` has no memory.
template <class Allocate>
std::optional<bound_block> make_block(bound_pool& owner, std::size_t bytes,
                                      std::optional<std::uintptr_t> handle, nb::object keeper,
                                      Allocate allocate) {
  const pool_access& pool = *owner;
  const memory_kind kind = pool.settings().kind;
  const placed_stream stream =
      bound_block::place(stream_at(handle.value_or(0)), kind, pool.settings().device);
  const placed_stream::scope on{stream};
  void* const data = allocate(handle ? on.get() : nullptr);
  if (data == nullptr && bytes != 0) return std::nullopt;
  return bound_block{{&pool, kind, data, bytes, stream.device()}, stream, std::move(keeper), nb::find(owner)};
}

inline std::optional<bound_block> allocate_block(bound_pool& pool, std::size_t bytes,
                                                 std::optional<std::uintptr_t> handle, nb::object keeper) {
  bound_block::release_postponed();
  return make_block(pool, bytes, handle, std::move(keeper), [&](CUstream stream) {
    return allocate_from(*pool, stream, bytes, after_room_in(*pool, without_gil));
  });
}

/// It leaves the postponed frees alone, since they can invalidate a capture that nobody has announced.
inline std::optional<bound_block> try_allocate_block(bound_pool& pool, std::size_t bytes,
                                                     std::optional<std::uintptr_t> handle,
                                                     nb::object keeper) {
  return make_block(pool, bytes, handle, std::move(keeper), [&](CUstream stream) {
    void* const hit = pool->try_hit(stream, bytes);
    return hit != nullptr ? hit : without_gil([&] {
      return pending_frees::all().has_room(pool->id()) ? pool->try_allocate(stream, bytes) : nullptr;
    });
  });
}

inline void bind_blocks(nb::module_& module) {
  module.attr("Exporter") = make_exporter_type();
  module.def("allocate_block", &allocate_block, nb::arg("pool"), nb::arg("size"), nb::arg("handle").none(),
             nb::arg("stream").none());
  module.def("try_allocate_block", &try_allocate_block, nb::arg("pool"), nb::arg("size"),
             nb::arg("handle").none(), nb::arg("stream").none());
  module.def("release_postponed", &bound_block::release_postponed);
  module.def("is_capturing", &is_capturing_created_stream);

  nb::class_<bound_block>(module, "Block")
      .def_prop_ro("address",
                   [](const bound_block& self) {
                     detail::require_driver_usable();
                     return address_of(self.memory().data);
                   })
      .def_prop_ro("size", [](const bound_block& self) { return self.memory().size; })
      .def_prop_ro("kind", [](const bound_block& self) { return self.memory().kind; })
      .def_prop_ro("device", [](const bound_block& self) { return self.memory().device; })
      .def_prop_ro(
          "stream",
          [](const bound_block& self) { return reinterpret_cast<std::uintptr_t>(self.stream().handle()); })
      .def("use_on",
           [](bound_block& self, std::uintptr_t handle, std::optional<int> device) {
             const placed_stream usual = self.place(stream_at(handle));
             self.use_on(device ? placed_stream{stream_at(handle), *device} : usual);
           })
      .def("admit_all_beside",
           [](bound_block& self, std::uintptr_t handle) {
             self.admit_all_beside(self.place(stream_at(handle)));
             // The current device may be a peer.
             self.admit_all_beside(
                 bound_block::place(stream_at(handle), memory_kind::none, self.memory().device));
           })
      .def(
          "move_to",
          [](bound_block& self, std::uintptr_t handle, nb::object keeper) {
            self.move_to(self.place(stream_at(handle)), std::move(keeper));
          },
          nb::arg("handle"), nb::arg("stream").none())
      .def("guard_reuse",
           [](bound_block& self) { self.admit_all_beside(self.place(CU_STREAM_LEGACY), heeded_by::reuse); })
      .def("check", [](const bound_block& self) { self.memory().check(); })
      .def("synchronize",
           [](const bound_block& self) {
             self.after_all_work("wait for a buffer", [&](const placed_stream& latest) {
               wait_on_host(latest);
               self.memory().check();
             });
           })
      .def(
          "enable_access_from",
          [](const bound_block& self, int device) {
            if (const from_peer* const received = self.memory().peer())
              return received->buffer.enable_access_from(device);
            if (const pool_access* const pool = self.memory().pool()) pool->enable_access_from(device);
          },
          unlocked{})
      .def("view", [](const bound_block& self, int device_type, int device_id) {
        using array = nb::ndarray<nb::array_api, std::uint8_t, nb::ndim<1>>;
        return array{self.memory().data,        {self.memory().size}, nb::find(self), {},
                     nb::dtype<std::uint8_t>(), device_type,          device_id};
      });
}

}  // namespace cupool::python
