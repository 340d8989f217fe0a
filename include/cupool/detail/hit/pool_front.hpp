// What a program's own code sees of a pool: enough for a hit, and the calls by which it misses.
#pragma once

#include <cupool/detail/hit/handle_counts.hpp>
#include <cupool/detail/hit/stream_caches.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// A resource can reach a library through a C interface, past the checks of the linker. So a handle starts
/// with a pointer to its pool, and the pool with this, in every release.
struct pool_mark {
  const process_state* maker;  ///< A process has one for each layout.
};

/// Every one is a `pool_state`. A null stream means a synchronous call.
class pool_front : public pool_mark {
 public:
  /// A device reset destroys its memory, so even a hit must ask.
  const bool can_be_lost;
  /// From the start of a sleep to the end of a wake.
  std::atomic<bool> is_asleep{false};
  stream_caches hits;
  handle_counts handles;

  /// False for a process that is traced, forked or exiting.
  [[nodiscard]] CUPOOL_INLINE bool is_undisturbed() const noexcept {
    return maker->mode.load(std::memory_order_relaxed) == 0;
  }

  /// Whether a request may be tried as a hit, with no further check.
  [[nodiscard]] CUPOOL_INLINE bool is_usual(std::size_t bytes, std::size_t alignment) const noexcept {
    return bytes - 1 < largest_request && alignment - 1 < largest_request &&
           (alignment & (alignment - 1)) == 0 && is_undisturbed() && !can_be_lost &&
           !is_asleep.load(std::memory_order_relaxed);
  }

  CUPOOL_INLINE void* allocate(CUstream stream, std::size_t bytes, std::size_t alignment) {
    if (CUPOOL_UNLIKELY(!is_usual(bytes, alignment))) return allocate_with_care(stream, bytes, alignment);
    void* const found = hits.try_allocate(stream, bytes, alignment);
    return CUPOOL_LIKELY(found != nullptr) ? found : allocate_on_miss(stream, bytes, alignment);
  }

  CUPOOL_INLINE void deallocate(CUstream stream, void* pointer, std::size_t bytes) noexcept {
    if (CUPOOL_UNLIKELY(pointer == nullptr)) return;
    if (CUPOOL_UNLIKELY(!is_undisturbed())) return deallocate_with_care(stream, pointer, bytes);
    deallocate_unobserved(stream, pointer, bytes);
  }

  /// Takes 1 from a count, which may end the pool.
  CUPOOL_SLOW_PATH void drop_handle(handle_share& share) noexcept;

 protected:
  explicit pool_front(bool may_be_lost) noexcept : pool_mark{&process()}, can_be_lost{may_be_lost} {}
  ~pool_front() = default;

 private:
  CUPOOL_INLINE void deallocate_unobserved(CUstream stream, void* pointer, std::size_t bytes) noexcept {
    const bool known_eager = stream != nullptr && surely_not_capturing(stream);
    const bool hit = CUPOOL_LIKELY(known_eager) ? hits.try_deallocate(stream, pointer)
                                                : stream == nullptr && hits.try_deallocate_sync(pointer);
    if (CUPOOL_UNLIKELY(!hit)) deallocate_on_miss(stream, known_eager, pointer, bytes);
  }

  CUPOOL_SLOW_PATH void* allocate_on_miss(CUstream stream, std::size_t bytes, std::size_t alignment);
  CUPOOL_SLOW_PATH void deallocate_on_miss(CUstream stream, bool known_eager, void* pointer,
                                           std::size_t bytes) noexcept;
  // For odd arguments, and for a process that is disturbed.
  CUPOOL_SLOW_PATH void* allocate_with_care(CUstream stream, std::size_t bytes, std::size_t alignment);
  CUPOOL_SLOW_PATH void deallocate_with_care(CUstream stream, void* pointer, std::size_t bytes) noexcept;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
