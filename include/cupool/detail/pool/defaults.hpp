// Finding and replacing the default pools. The definitions need the pool classes, so pools.hpp includes them.
#pragma once

#include <cupool/detail/pool/pool_ref.hpp>

CUPOOL_BEGIN_NAMESPACE

class memory_pool_base;

namespace detail {

inline const pool_ref& interface_of(const memory_pool_base& pool) noexcept;

/// Makes the pool at first use.
CUPOOL_API pool_ref default_pool(memory_kind kind, int device);

/// The same, as a handle of the class for its kind, which lasts until exit.
CUPOOL_API memory_pool_base& lasting_default_pool(memory_kind kind, int device);

CUPOOL_API void set_default(memory_kind kind, int device, const memory_pool_base& pool);

}  // namespace detail
CUPOOL_END_NAMESPACE
