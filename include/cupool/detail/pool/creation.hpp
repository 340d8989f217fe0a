// The birth of pools.
#pragma once

#include <cupool/detail/base/memory_kind.hpp>
#include <cupool/detail/pool/pool_ref.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// A pool is for the device of its `place` if that names one, and otherwise for the current one. `usual` is
/// what `backing::automatic` tries when the environment names none.
CUPOOL_API pool_ref make_pool(memory_kind kind, location place, const memory_pool_properties& properties,
                              backing usual);

CUPOOL_API pool_ref wrap_pool(memory_kind kind, CUmemoryPool theirs);

/// If this throws, the driver's pool is still the caller's.
CUPOOL_API pool_ref adopt_pool(memory_kind kind, CUmemoryPool theirs);

/// The current device. Starts the driver.
CUPOOL_API int default_device();

CUPOOL_API bool has_managed_pools() noexcept;

}  // namespace detail
CUPOOL_END_NAMESPACE

#ifndef CUPOOL_COMPILED
#include <cupool/detail/pool/creation.ipp>
#endif
