// What handles, resources and buffers ask of the library.
#pragma once

#include <cupool/detail/adapters/scope_ref.hpp>
#include <cupool/detail/base/memory_kind.hpp>
#include <cupool/detail/hit/pool_ref.hpp>
#include <cupool/properties.hpp>

CUPOOL_BEGIN_NAMESPACE

class memory_pool_base;

namespace detail {

inline const pool_ref& ref_of(const memory_pool_base& pool) noexcept;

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

/// Makes the pool at first use.
CUPOOL_API pool_ref default_pool(memory_kind kind, int device);

/// The same, as a handle of the class for its kind, which lasts until exit.
CUPOOL_API memory_pool_base& lasting_default_pool(memory_kind kind, int device);

CUPOOL_API void set_default(memory_kind kind, int device, const memory_pool_base& pool);

/// The GPU that the pool is for.
CUPOOL_API int device_of_pool(const pool_ref& pool);
CUPOOL_API location place_of_pool(const pool_ref& pool);

CUPOOL_API void record_use_in_pool(const pool_ref& pool, const void* pointer, CUstream stream);
CUPOOL_API void record_stream_in_pool(const pool_ref& pool, const void* pointer, CUstream stream);

CUPOOL_API scope_ref open_scope(const pool_ref& pool, scope_ref&& parent, std::string_view name,
                                std::size_t limit);

// In the calls below, a null stream means a synchronous call, and `tag` is a scope's or none.

CUPOOL_API void* allocate_in_scope(const pool_ref& pool, block_tag tag, CUstream stream, std::size_t bytes,
                                   std::size_t alignment);

CUPOOL_INLINE void* allocate_in_pool(const pool_ref& pool, block_tag tag, CUstream stream, std::size_t bytes,
                                     std::size_t alignment) {
  return tag == block_tag::none ? pool.allocate(stream, bytes, alignment)
                                : allocate_in_scope(pool, tag, stream, bytes, alignment);
}

CUPOOL_API void* try_allocate_in_pool(const pool_ref& pool, block_tag tag, CUstream stream, std::size_t bytes,
                                      std::size_t alignment);

/// Changes a live block's size in the order of `stream`, with its contents and without copying all of them.
/// False if it cannot. Even then, or if it throws, the block may have moved, which `pointer` shows.
CUPOOL_API bool resize_in_pool(const pool_ref& pool, block_tag tag, CUstream stream, void*& pointer,
                               std::size_t old_bytes, std::size_t bytes);

}  // namespace detail
CUPOOL_END_NAMESPACE
