// The birth of pools.
#pragma once

#include <cupool/detail/base/memory_kind.hpp>
#include <cupool/detail/pool/pool_interface.hpp>
#include <memory>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// A pool is for the device of its `place` if that names one, and otherwise for the current one. `usual` is
/// what `backing::automatic` tries when the environment names none.
CUPOOL_API std::shared_ptr<pool_interface> make_pool(memory_kind kind, location place,
                                                     const memory_pool_properties& properties, backing usual);

CUPOOL_API std::shared_ptr<pool_interface> wrap_pool(memory_kind kind, CUmemoryPool theirs);

/// The handle that `make` gave, with `device` current, when this was first called for that kind and device.
CUPOOL_API void* default_pool(memory_kind kind, int device, std::shared_ptr<void> (*make)());

/// The current device. Starts the driver.
CUPOOL_API int default_device();

CUPOOL_API bool has_managed_pools() noexcept;

}  // namespace detail
CUPOOL_END_NAMESPACE

#ifndef CUPOOL_COMPILED
#include <cupool/detail/pool/creation.ipp>
#endif
