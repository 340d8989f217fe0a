// The default pools.
#pragma once

#include <cupool/pools.hpp>
#include <memory>

CUPOOL_BEGIN_NAMESPACE

namespace detail {

template <class Pool>
Pool& default_pool_of(memory_kind kind, int device) {
  const auto make = []() -> std::shared_ptr<void> { return std::make_shared<Pool>(); };
  return *static_cast<Pool*>(default_pool(kind, device, make));
}

}  // namespace detail

device_memory_pool& default_device_pool(int device) {
  return detail::default_pool_of<device_memory_pool>(detail::memory_kind::device, device);
}

pinned_memory_pool& default_pinned_pool(int device) {
  return detail::default_pool_of<pinned_memory_pool>(detail::memory_kind::pinned, device);
}

managed_memory_pool& default_managed_pool(int device) {
  return detail::default_pool_of<managed_memory_pool>(detail::memory_kind::managed, device);
}

CUPOOL_END_NAMESPACE
