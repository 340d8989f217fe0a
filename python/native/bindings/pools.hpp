// The native half of `_pools.py`.
#pragma once

#include <src/base/size_units.hpp>

#include "../frameworks/pool_table.hpp"
#include "interpreter.hpp"
#include "overflow_warning.hpp"

namespace cupool::python {

using bound_pool = ending_unlocked<pool_access>;

/// In the order of `cupool.PoolStatistics`.
inline auto as_tuple(const pool_statistics& now) {
  return std::tuple{now.live_bytes,  now.cached_bytes, now.reserved_bytes,  now.peak_reserved_bytes,
                    now.allocations, now.driver_calls, now.peak_live_bytes, now.host_bytes};
}

inline pool_access make_pool(memory_kind kind, location place, const memory_pool_properties& properties) {
  if (kind == memory_kind::pinned) return pool_access{pinned_memory_pool{place, properties}};
  if (kind == memory_kind::managed) return pool_access{managed_memory_pool{place, properties}};
  return pool_access{place == location::none() ? device_memory_pool{properties}
                                               : device_memory_pool{place.id, properties}};
}

inline void bind_pools(nb::module_& module) {
  nb::enum_<memory_kind>(module, "Kind")
      .value("device", memory_kind::device)
      .value("pinned", memory_kind::pinned)
      .value("managed", memory_kind::managed);
  nb::enum_<location::kind>(module, "Place")
      .value("none", location::kind::none)
      .value("device", location::kind::device)
      .value("host", location::kind::host)
      .value("numa", location::kind::numa);
  nb::enum_<backing> backings{module, "Backing"};
  for (const backing each : detail::all_backings) backings.value(detail::name_of(each), each);

  module.def("parse_percentage", [](const std::string& text) { return detail::parse_percentage(text); });
  module.def("parse_size", [](const std::string& text) { return detail::parse_size(text); });
  module.def("has_managed_pools", &managed_memory_pool::is_supported, unlocked{});
  module.def(
      "resolve_device",
      [](std::optional<int> device) {
        const int number = device.value_or(detail::default_device());
        detail::require_device(number, "use device " + std::to_string(number));
        return number;
      },
      unlocked{});

  nb::class_<bound_pool>(module, "Pool")
      .def("__init__",
           [](bound_pool* self, memory_kind kind, location::kind place, int place_id,
              std::size_t initial_size, std::size_t threshold, bool shareable, size_limit max_size,
              bool cache, backing wanted, size_limit overflow_size, bool checks, bool every_byte) {
             const auto handles = shareable ? cudaMemHandleTypePosixFileDescriptor : cudaMemHandleTypeNone;
             new (self) bound_pool{without_gil([&] {
               const int device = place == location::kind::device ? place_id : detail::default_device();
               const pool_access made =
                   make_pool(kind, {place, place_id},
                             {initial_size, threshold, handles, bytes_of(max_size, device), cache, wanted,
                              bytes_of(overflow_size, device), checks, every_byte});
               made.on_overflow(warn_of_overflow);
               return made;
             })};
           })
      .def("place", [](bound_pool& self) { return std::pair{self->place().type, self->place().id}; })
      .def("backing", [](bound_pool& self) { return self->backing(); })
      .def("handle", [](bound_pool& self) { return reinterpret_cast<std::uintptr_t>(self->get()); })
      .def(
          "statistics", [](bound_pool& self) { return as_tuple(self->statistics()); }, unlocked{})
      .def(
          "reset_peaks",
          [](bound_pool& self) {
            self->set_attribute(attributes::reserved_mem_high, 0);
            self->set_attribute(attributes::used_mem_high, 0);
          },
          unlocked{})
      .def(
          "trim", [](bound_pool& self, std::size_t bytes) { self->trim_to(bytes); }, unlocked{})
      .def(
          "try_trim", [](bound_pool& self, std::size_t bytes) { return self->try_trim_to(bytes); },
          unlocked{})
      .def(
          "sleep",
          [](bound_pool& self, bool keep) { self->sleep(keep ? contents::keep : contents::discard); },
          unlocked{})
      .def(
          "wake",
          [](bound_pool& self, bool keep_backups) {
            self->wake(keep_backups ? backups::keep : backups::release);
          },
          unlocked{})
      .def("is_asleep", [](bound_pool& self) { return self->is_asleep(); })
      .def("checks",
           [](bound_pool& self) {
             const detail::checker* const checks = self->checks();
             return std::pair{checks != nullptr, checks != nullptr && checks->settings().of_large_blocks ==
                                                                          detail::coverage::every_byte};
           })
      .def("overflow_size", [](bound_pool& self) { return self->overflow_size(); })
      .def(
          "max_pool_size", [](bound_pool& self) { return self->max_pool_size(); }, unlocked{})
      .def(
          "set_max_pool_size",
          [](bound_pool& self, size_limit limit) {
            self->set_max_pool_size(bytes_of(limit, self->settings().device));
          },
          unlocked{})
      .def(
          "set_release_threshold",
          [](bound_pool& self, std::size_t bytes) {
            self->set_attribute(attributes::release_threshold, bytes);
          },
          unlocked{})
      .def(
          "owns",
          [](bound_pool& self, std::uintptr_t address) {
            return self->owns(reinterpret_cast<void*>(address));
          },
          unlocked{})
      .def(
          "enable_access_from",
          [](bound_pool& self, const std::vector<int>& devices, bool read_only) {
            self->enable_access_from(devices, read_only ? peer_access::read_only : peer_access::read_write);
          },
          unlocked{})
      .def(
          "disable_access_from",
          [](bound_pool& self, const std::vector<int>& devices) { self->disable_access_from(devices); },
          unlocked{})
      .def(
          "is_accessible_from", [](bound_pool& self, int device) { return self->is_accessible_from(device); },
          unlocked{});
}

}  // namespace cupool::python
