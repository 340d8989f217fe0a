// The pools that the frameworks share, as the package's functions and adapters use them.
#pragma once

#include <cupool/trace.hpp>

#include "../torch/torch_engine.hpp"
#include "pools.hpp"

namespace cupool::python {

// These are never destroyed: the frameworks free until the process ends.
inline pool_table& pools() {
  static auto* const table = new pool_table{warn_of_overflow};
  return *table;
}

inline torch_engine& the_torch_engine() {
  static auto* const only = new torch_engine{pools()};
  return *only;
}

/// Needs the GIL, and drops it to make the pool.
inline framework_pool& shared_pool(memory_kind kind, int device) {
  framework_pool* const found = pools().find(kind, device);
  return found != nullptr ? *found : *without_gil([&] { return &pools().get(kind, device); });
}

/// By default, the current device's.
inline framework_pool* find_pool(memory_kind kind, std::optional<int> device) {
  return pools().find(kind, device ? *device : pool_access::device_in_use().value_or(-1));
}

inline void bind_framework_pools(nb::module_& module) {
  module.def("set_max_pool_size", [](size_limit limit) { pools().set_max_pool_size(limit); }, unlocked{});
  module.def("set_overflow_size", [](size_limit most) { pools().set_overflow_size(most); }, unlocked{});
  module.def("allocate", [](int device, std::size_t bytes, std::uintptr_t stream) {
    return address_of(
        shared_pool(memory_kind::device, device).allocate(stream_at(stream), bytes, without_gil));
  });
  module.def("deallocate", [](int device, std::uintptr_t address, std::size_t bytes, std::uintptr_t stream) {
    if (framework_pool* const pool = pools().find(memory_kind::device, device))
      pool->deallocate(stream_at(stream), pointer_to(address), bytes, without_gil);
  });

  module.def("allocate_dedicated", [](int device, std::size_t bytes) {
    framework_pool& pool = shared_pool(memory_kind::device, device);
    return address_of(without_gil([&] { return pool.allocate_dedicated(bytes); }));
  });
  module.def(
      "free_dedicated",
      [](int device, std::uintptr_t address) {
        if (framework_pool* const pool = pools().find(memory_kind::device, device))
          pool->free_dedicated(pointer_to(address));
      },
      unlocked{});

  module.def("limit", [](int device) {
    const framework_pool* const pool = pools().find(memory_kind::device, device);
    return pool != nullptr ? pool->pool().capacity() : SIZE_MAX;
  });
  module.def(
      "set_limit",
      [](int device, std::size_t bytes) {
        pools().get(memory_kind::device, device).pool().set_capacity(bytes);
      },
      unlocked{});
  module.def(
      "empty_pool",
      [](memory_kind kind, int device) {
        if (framework_pool* const pool = pools().find(kind, device)) pool->trim_to(0);
      },
      unlocked{});

  module.def(
      "statistics",
      [](memory_kind kind, std::optional<int> device) {
        framework_pool* const pool = find_pool(kind, device);
        return as_tuple(pool != nullptr ? pool->statistics() : pool_statistics{});
      },
      unlocked{});
  module.def(
      "lifetime_peaks",
      [] {
        std::vector<std::tuple<int, std::size_t, std::size_t>> all;
        if (!detail::driver_usable()) return all;  // A forked child has only copies of its parent's pools.
        pools().for_each(memory_kind::device, [&](framework_pool& pool) {
          const peak_bytes most = pool.lifetime_peaks();
          all.emplace_back(pool.device(), most.live, most.reserved);
        });
        return all;
      },
      unlocked{});
  module.def("backing", [](std::optional<int> device) -> std::optional<std::string> {
    const framework_pool* const pool = find_pool(memory_kind::device, device);
    if (pool == nullptr) return std::nullopt;
    return detail::name_of(pool->pool().backing());
  });
  module.def(
      "trim",
      [](std::size_t keep_bytes) {
        for (const memory_kind kind : {memory_kind::device, memory_kind::pinned})
          pools().for_each(kind, [&](framework_pool& pool) { pool.trim_to(keep_bytes); });
      },
      unlocked{});

  module.def("start_trace", [](const nb::bytes& path) {
    without_gil([name = std::string{view_of(path)}] { start_trace(name); });
  });
  module.def("stop_trace", [] {
    nb::list files;
    for (const std::string& path : without_gil(stop_trace)) files.append(copy_of(path));
    return files;
  });
}

}  // namespace cupool::python
