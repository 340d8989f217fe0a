// What all handles and resources of one pool share: its settings and its cache.
#pragma once

#include <cupool/detail/base/memory_kind.hpp>
#include <cupool/detail/cache/block_cache.hpp>
#include <cupool/detail/pool/handle_counts.hpp>
#include <cupool/detail/pool/pool_interface.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class dedicated_blocks;

struct pool_settings {
  memory_kind kind;
  int device;  ///< The GPU that the pool is for.
  cudaMemAllocationHandleType handle_types;
  bool caching;  ///< In effect, which the environment has a say in.
  std::size_t max_pool_size;
  bool can_be_lost;  ///< A device reset destroys its memory, so even a hit must ask.
};

/// Not final: that would let the compiler turn a call through the interface into one to this library's code.
class CUPOOL_EXPORTED pool_state : public pool_interface {
 public:
  const std::uint64_t id = process().pools++;
  const pool_settings settings;
  block_cache cache;
  const std::shared_ptr<dedicated_blocks> dedicated;
  /// The drop-in functions give its dedicated blocks, unless the program has made the pool itself.
  bool is_own_default = false;
  handle_counts handles;
  /// Expires with the pool.
  const std::shared_ptr<const void> lifetime = std::make_shared<char>();

  CUPOOL_API pool_state(memory_kind kind, std::unique_ptr<memory_source> source,
                        const memory_pool_properties& properties,
                        void (*reclaim_ended_pools)(waiting) noexcept,
                        void (*after_last_handle)(pool_state*) noexcept);
  CUPOOL_API ~pool_state() override;

  CUPOOL_INLINE void* allocate_inline(CUstream stream, std::size_t bytes, std::size_t alignment) {
    const bool usual = bytes - 1 < largest_request && alignment - 1 < largest_request &&
                       (alignment & (alignment - 1)) == 0 &&
                       maker->mode.load(std::memory_order_relaxed) == 0 && !settings.can_be_lost;
    if (CUPOOL_UNLIKELY(!usual)) return allocate_with_care(stream, bytes, alignment);
    void* const found = cache.try_allocate(stream, bytes, alignment);
    return CUPOOL_LIKELY(found != nullptr) ? found : cache.allocate_on_miss(stream, bytes, alignment);
  }

  CUPOOL_INLINE void deallocate_inline(CUstream stream, void* pointer, std::size_t bytes) noexcept {
    if (CUPOOL_UNLIKELY(pointer == nullptr)) return;
    if (CUPOOL_UNLIKELY(maker->mode.load(std::memory_order_relaxed) != 0))
      return deallocate_with_care(stream, pointer, bytes);
    cache.deallocate(stream, pointer, bytes);
  }

  CUPOOL_SLOW_PATH void* allocate(CUstream stream, std::size_t bytes, std::size_t alignment) override;
  CUPOOL_SLOW_PATH void deallocate(CUstream stream, void* pointer, std::size_t bytes) noexcept override;
  CUPOOL_API void record_stream(const void* pointer, CUstream stream) override;
  CUPOOL_API void record_use(const void* pointer, CUstream stream) override;
  [[nodiscard]] CUPOOL_API CUmemoryPool handle() const noexcept override;
  [[nodiscard]] CUPOOL_API int device() const noexcept override;
  [[nodiscard]] CUPOOL_API location where() const noexcept override;
  CUPOOL_API void trim_to(std::size_t bytes) override;
  CUPOOL_API std::size_t attribute(CUmemPool_attribute which) override;
  CUPOOL_API void set_attribute(CUmemPool_attribute which, std::size_t value) override;
  CUPOOL_API void set_access_from(const int* devices, std::size_t count, int flags) override;
  CUPOOL_API bool is_accessible_from(int device) override;
  CUPOOL_API void statistics(pool_statistics* result, std::size_t size) override;
  [[nodiscard]] CUPOOL_API backing backing_in_effect() const noexcept override;
  CUPOOL_API bool owns(const void* pointer) override;
  CUPOOL_API bool resize(CUstream stream, void*& pointer, std::size_t old_bytes, std::size_t bytes) override;
  [[nodiscard]] CUPOOL_API bool is_lost() const noexcept override;
  CUPOOL_API void drop_handle(handle_share& share) noexcept override;

  // The rest is for a pool that has passed `with_known_layout`.
  /// Usable at once. Null for zero bytes.
  CUPOOL_API void* allocate_dedicated(std::size_t bytes);
  // See `dedicated_blocks::free` and `free_in_batch`.
  CUPOOL_API bool free_dedicated(void* pointer, CUstream stream);
  CUPOOL_API bool free_dedicated_in_batch(void* pointer);
  [[nodiscard]] CUPOOL_API pool_statistics dedicated_statistics() const;
  /// Whether `pointer` lies in a dedicated block, be it live or not.
  [[nodiscard]] CUPOOL_API bool has_dedicated_around(const void* pointer) const;

  CUPOOL_API pool_snapshot snapshot();
  CUPOOL_API void set_handler(out_of_memory_handler handler);

 private:
  // For odd arguments, and for a process that is traced, forked or exiting.
  CUPOOL_SLOW_PATH void* allocate_with_care(CUstream stream, std::size_t bytes, std::size_t alignment);
  CUPOOL_SLOW_PATH void deallocate_with_care(CUstream stream, void* pointer, std::size_t bytes) noexcept;
  CUPOOL_API void require_usable() const;
  CUPOOL_API void observe_dedicated_free(void* pointer, CUstream stream);

  void (*const after_last_handle_)(pool_state*) noexcept;
};

// The hit is inlined wherever the pool's layout is the calling library's own.

CUPOOL_INLINE void* allocate_from(pool_interface& pool, CUstream stream, std::size_t bytes,
                                  std::size_t alignment) {
  return CUPOOL_LIKELY(pool.has_known_layout())
             ? static_cast<pool_state&>(pool).allocate_inline(stream, bytes, alignment)
             : pool.allocate(stream, bytes, alignment);
}

CUPOOL_INLINE void deallocate_to(pool_interface& pool, CUstream stream, void* pointer,
                                 std::size_t bytes) noexcept {
  if (CUPOOL_UNLIKELY(!pool.has_known_layout())) return pool.deallocate(stream, pointer, bytes);
  static_cast<pool_state&>(pool).deallocate_inline(stream, pointer, bytes);
}

/// For whatever needs more of a pool than its interface. Throws `std::invalid_argument` for another layout's
/// pool.
CUPOOL_API pool_state& with_known_layout(pool_interface& pool);

}  // namespace detail
CUPOOL_END_NAMESPACE

#ifndef CUPOOL_COMPILED
#include <cupool/detail/pool/pool_state.ipp>
#endif
