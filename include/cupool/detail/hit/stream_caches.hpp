// The hits: the allocations and frees that one heap can serve alone.
#pragma once

#include <cupool/detail/hit/live_gauge.hpp>
#include <cupool/detail/hit/locked_heap.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// What takes a hit's block from its heap, under that heap's lock. It can also refuse, with null.
struct untagged_taker {
  CUPOOL_INLINE block* operator()(heap& from, std::size_t size, std::size_t alignment) const {
    return CUPOOL_LIKELY(alignment <= granule) ? from.take(size) : from.take(size, alignment);
  }
};

/// The part of a pool's cache that a hit uses; the engine fills it. Thread-safe, and no call blocks. A null
/// stream means a synchronous call. The frees say no to any pointer that is not a live block of the pool.
class stream_caches {
 public:
  live_gauge gauge;
  heap_directory directory;

  /// Null on a miss. Size and alignment are from 1 to `largest_request`.
  template <class Taker = untagged_taker>
  CUPOOL_INLINE void* try_allocate(CUstream stream, std::size_t bytes, std::size_t alignment,
                                   Taker take = {}) {
    unsigned long long id = locked_heap::no_stream;
    if (stream != nullptr && CUPOOL_UNLIKELY(!surely_not_capturing(stream) || !try_get_id(stream, id)))
      return nullptr;
    return try_allocate_known(stream, id, bytes, alignment, take);
  }

  /// The same for a caller that knows the stream's id, and that it is not capturing.
  template <class Taker = untagged_taker>
  CUPOOL_INLINE void* try_allocate_known(CUstream stream, unsigned long long id, std::size_t bytes,
                                         std::size_t alignment, Taker take = {}) {
    const unsigned seat = own_seat();
    locked_heap* const from =
        stream != nullptr ? directory.find(heap_directory::key_of(stream, id)) : directory.synchronous(seat);
    if (CUPOOL_UNLIKELY(from == nullptr)) return nullptr;
    const hit_lock lock{*from};
    if (CUPOOL_UNLIKELY(from->stream_id != id)) return nullptr;
    const std::size_t size = round_up(bytes, granule);
    if (CUPOOL_UNLIKELY(gauge.is_metered()) && !gauge.take_headroom(size, &from->headroom)) return nullptr;
    const block* const found = take(from->blocks(), size, alignment);
    if (CUPOOL_UNLIKELY(found == nullptr)) return nullptr;
    gauge.add(seat, size);
    return found->pointer();
  }

  /// For a stream that is not capturing. It records no event: only this heap's stream gets the block.
  ///
  /// A new stream with an old handle must miss. It may be in a context that the pool has never seen, and
  /// which a wait for the device would then leave out.
  CUPOOL_INLINE bool try_deallocate(CUstream stream, void* pointer) noexcept {
    unsigned long long id = 0;
    if (CUPOOL_UNLIKELY(!try_get_id(stream, id))) return false;
    locked_heap* const to = directory.find(heap_directory::key_of(stream, id));
    if (CUPOOL_UNLIKELY(to == nullptr)) return false;

    const unsigned seat = own_seat();
    const hit_lock lock{*to};
    if (CUPOOL_UNLIKELY(to->stream_id != id)) return false;
    heap& blocks = to->blocks();
    block* const item = find_simple_block(blocks, pointer);
    if (CUPOOL_UNLIKELY(item == nullptr)) return false;
    if (CUPOOL_UNLIKELY(blocks.kept_with(*item) >= to->fence_limit ||
                        blocks.touched_bytes() >= to->touch_limit))
      return false;
    gauge.remove(seat, *item);
    blocks.stamp(*item);
    blocks.stash(*item);
    return true;
  }

  /// The same for any stream.
  CUPOOL_INLINE bool try_deallocate_if_eager(CUstream stream, void* pointer) noexcept {
    return surely_not_capturing(stream) && try_deallocate(stream, pointer);
  }

  CUPOOL_INLINE bool try_deallocate_sync(void* pointer) noexcept {
    const unsigned seat = own_seat();
    locked_heap* const to = directory.synchronous(seat);
    if (CUPOOL_UNLIKELY(to == nullptr)) return false;
    const hit_lock lock{*to};
    block* const item = find_simple_block(to->blocks(), pointer);
    if (CUPOOL_UNLIKELY(item == nullptr)) return false;
    gauge.remove(seat, *item);
    to->blocks().stash(*item);
    return true;
  }

  /// A free that follows no stream, though any may still use the block. The stream that allocated it, which
  /// is not touched and may be gone, can have it again at once. Any other gets it only behind a context
  /// fence.
  CUPOOL_INLINE bool try_deallocate_loosely(CUstream stream, unsigned long long id, void* pointer) noexcept {
    locked_heap* const to = directory.find(heap_directory::key_of(stream, id));
    if (CUPOOL_UNLIKELY(to == nullptr || id == locked_heap::no_stream)) return false;
    const unsigned seat = own_seat();
    const hit_lock lock{*to};
    if (CUPOOL_UNLIKELY(to->stream_id != id || !to->is_loose)) return false;
    block* const item = find_simple_block(to->blocks(), pointer);
    if (CUPOOL_UNLIKELY(item == nullptr)) return false;
    gauge.remove(seat, *item);
    to->blocks().stamp(*item);
    to->blocks().stash(*item);
    return true;
  }

 private:
  /// Null unless the block is live in `from`, and its free concerns no one else.
  CUPOOL_INLINE static block* find_simple_block(heap& from, void* pointer) noexcept {
    from.settle();
    block* const item = from.find_live(reinterpret_cast<std::uintptr_t>(pointer));
    const bool simple =
        item != nullptr && item->hold_count == 0 && !item->parent->transient && !item->parent->one_off;
    return CUPOOL_LIKELY(simple) ? item : nullptr;
  }
};

}  // namespace detail
CUPOOL_END_NAMESPACE
