// The cache's facade, and the hit. Nothing outside this folder includes any other header of it.
#pragma once

#include <cupool/detail/cache/live_gauge.hpp>
#include <cupool/detail/cache/terms.hpp>
#include <cupool/detail/order/locked_heap.hpp>
#include <cupool/detail/source/waiting.hpp>
#include <cupool/properties.hpp>
#include <cupool/snapshot.hpp>
#include <memory>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class memory_source;
class scratch_group;
struct cache_state;

/// Thread-safe. Everywhere here, a null stream means a synchronous call.
class block_cache {
 public:
  /// `reclaim_ended_pools` is a last resort for memory.
  CUPOOL_API block_cache(std::unique_ptr<memory_source> source, const cache_settings& settings,
                         void (*reclaim_ended_pools)(waiting) noexcept);
  block_cache(const block_cache&) = delete;
  block_cache& operator=(const block_cache&) = delete;
  CUPOOL_API ~block_cache();

  [[nodiscard]] CUPOOL_API memory_source& source() const noexcept;

  /// The hit, or null. Size and alignment are from 1 to `largest_request`.
  CUPOOL_INLINE void* try_allocate(CUstream stream, std::size_t bytes, std::size_t alignment) {
    unsigned long long id = locked_heap::no_stream;
    if (stream != nullptr && CUPOOL_UNLIKELY(!surely_not_capturing(stream) || !try_get_id(stream, id)))
      return nullptr;
    return try_allocate_known(stream, id, bytes, alignment);
  }

  /// The same for a caller that knows the stream's id, and that it is not capturing.
  CUPOOL_INLINE void* try_allocate_known(CUstream stream, unsigned long long id, std::size_t bytes,
                                         std::size_t alignment) {
    const unsigned seat = own_seat();
    locked_heap* const from = stream != nullptr ? directory_.find(heap_directory::key_of(stream, id))
                                                : directory_.synchronous(seat);
    if (CUPOOL_UNLIKELY(from == nullptr)) return nullptr;
    const hit_lock lock{*from};
    if (CUPOOL_UNLIKELY(from->stream_id != id)) return nullptr;
    const std::size_t size = round_up(bytes, granule);
    const block* const found = CUPOOL_LIKELY(alignment <= granule) ? from->blocks().take(size)
                                                                   : from->blocks().take(size, alignment);
    if (CUPOOL_UNLIKELY(found == nullptr)) return nullptr;
    gauge_.add(seat, size);
    return found->pointer();
  }

  /// Takes any size but zero, and throws `out_of_memory`.
  CUPOOL_SLOW_PATH void* allocate_on_miss(CUstream stream, std::size_t bytes, std::size_t alignment);

  /// `bytes` serves only to describe an invalid free.
  CUPOOL_INLINE void deallocate(CUstream stream, void* pointer, std::size_t bytes) noexcept {
    const bool known_eager = stream != nullptr && surely_not_capturing(stream);
    if (CUPOOL_LIKELY(known_eager) ? try_deallocate(stream, pointer)
                                   : stream == nullptr && try_deallocate_sync(pointer)) {
      return;
    }
    deallocate_on_miss(stream, known_eager, pointer, bytes);
  }

  /// Only the hit of a free on a stream. It says no to any pointer that is not a live block of this pool.
  CUPOOL_INLINE bool deallocate_if_hit(CUstream stream, void* pointer) noexcept {
    return surely_not_capturing(stream) && try_deallocate(stream, pointer);
  }

  /// The same for a caller that knows the stream's id, and that it is not capturing.
  CUPOOL_INLINE bool try_deallocate_known(CUstream stream, unsigned long long id, void* pointer) noexcept {
    locked_heap* const to = directory_.find(heap_directory::key_of(stream, id));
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
    gauge_.remove(seat, item->live_size());
    blocks.stamp(*item);
    blocks.stash(*item);
    return true;
  }

  /// A free that follows no stream, though any may still use the block. The stream that allocated it, which
  /// is not touched and may be gone, can have it again at once. Any other gets it only behind a context
  /// fence. This is the hit, and says no to any other case.
  CUPOOL_INLINE bool try_deallocate_loosely(CUstream stream, unsigned long long id, void* pointer) noexcept {
    locked_heap* const to = directory_.find(heap_directory::key_of(stream, id));
    if (CUPOOL_UNLIKELY(to == nullptr || id == locked_heap::no_stream)) return false;
    const unsigned seat = own_seat();
    const hit_lock lock{*to};
    if (CUPOOL_UNLIKELY(to->stream_id != id || !to->is_loose)) return false;
    block* const item = find_simple_block(to->blocks(), pointer);
    if (CUPOOL_UNLIKELY(item == nullptr)) return false;
    gauge_.remove(seat, item->live_size());
    to->blocks().stamp(*item);
    to->blocks().stash(*item);
    return true;
  }
  CUPOOL_SLOW_PATH void deallocate_loosely(unsigned long long id, void* pointer) noexcept;
  /// Records a context fence if much memory waits for one, and no announced capture is open.
  CUPOOL_API void fence_loose_memory();

  /// Changes a live block's size in the order of `stream`, with its contents and without copying all of them.
  /// False if it cannot. Even then, or if it throws, the block may have moved, which `pointer` shows.
  CUPOOL_API bool resize(CUstream stream, void*& pointer, std::size_t bytes);

  /// Null if this pool's graphs cannot share memory.
  [[nodiscard]] CUPOOL_API std::shared_ptr<scratch_group> make_group();
  /// Throws `std::invalid_argument` unless `stream` captures, and that capture has not allocated yet.
  CUPOOL_API void join_group(const std::shared_ptr<scratch_group>& group, CUstream stream);

  // These three throw `std::invalid_argument` unless the memory is inside a live block.
  CUPOOL_API void record_use(const void* pointer, CUstream stream);
  CUPOOL_API void record_stream(const void* pointer, CUstream stream);
  CUPOOL_API loan lend(const void* pointer, std::size_t bytes);

  /// Makes a running loan take one more `end_loan`. Its block may have been freed.
  CUPOOL_API void lend_again(const loan& running) noexcept;
  /// The borrower's work on the block must have ended.
  CUPOOL_API void end_loan(const loan& ended) noexcept;
  /// Keeps the segment of a running loan from the source, though not from reuse, until as many `end_export`.
  CUPOOL_API void begin_export(const loan& running) noexcept;
  CUPOOL_API void end_export(const loan& earlier) noexcept;
  CUPOOL_API void add_reclaimer(std::weak_ptr<reclaimer> added);

  /// Whether `pointer` lies in a segment.
  [[nodiscard]] CUPOOL_API bool spans(const void* pointer) const;
  /// Whether it lies in a live block.
  [[nodiscard]] CUPOOL_API bool owns(const void* pointer) const;
  /// Whether a live block starts there.
  [[nodiscard]] CUPOOL_API bool has_block_at(const void* pointer) const;

  /// Whether a block starts there that is live, or is freed and still has a hold.
  [[nodiscard]] CUPOOL_API bool is_taken(const void* pointer) const;
  CUPOOL_API void set_observer(segment_observer* observer);

  /// Sets a limit of at most `max_pool_size`. A pool that has more stops growing, and a trim shrinks it.
  CUPOOL_API void set_capacity(std::size_t bytes);
  [[nodiscard]] CUPOOL_API std::size_t capacity() const;
  /// Counts memory from elsewhere against the limit, if there is room. Waits for no work.
  [[nodiscard]] CUPOOL_API bool charge(std::size_t bytes);
  /// The same for what `acquire` gets, which says false if the machine has no room. The pool gives up all
  /// that it can for that, asks its handler, and at last throws `out_of_memory`.
  CUPOOL_API void charge_for(std::size_t bytes, const std::function<bool()>& acquire);
  CUPOOL_API void discharge(std::size_t bytes) noexcept;

  void reset_live_peak() noexcept { gauge_.reset(); }
  CUPOOL_API void set_threshold(std::size_t bytes);
  CUPOOL_API void set_handler(out_of_memory_handler handler);
  CUPOOL_API void trim_to(std::size_t bytes);
  /// Waits for all work in every context. Invalidates any open capture.
  CUPOOL_API void wait_for_device();

  /// For a pool that nobody can use any more. Returns what it can, and says whether the cache can be
  /// destroyed. Blocks that were never freed stay allocated, as they do when a driver pool is destroyed.
  /// Needs a `driver_scope`.
  CUPOOL_API bool wind_down(waiting for_users);

  /// Takes back what has become free, as far as the driver will say. The three calls below do not.
  CUPOOL_API void refresh();
  [[nodiscard]] CUPOOL_API pool_statistics statistics() const;
  [[nodiscard]] CUPOOL_API pool_snapshot snapshot() const;
  /// Makes no driver call.
  [[nodiscard]] CUPOOL_API std::size_t live_bytes() const;

  /// Walks every record, and throws `std::logic_error` with the first rule that is broken.
  CUPOOL_API void validate() const;

 private:
  friend struct cache_probe;  // For the cache's own tests.

  /// Null unless the block is live in `from`, and its free concerns no one else.
  CUPOOL_INLINE static block* find_simple_block(heap& from, void* pointer) noexcept {
    from.settle();
    block* const item = from.find_live(reinterpret_cast<std::uintptr_t>(pointer));
    const bool simple =
        item != nullptr && item->hold_count == 0 && !item->parent->transient && !item->parent->one_off;
    return CUPOOL_LIKELY(simple) ? item : nullptr;
  }

  /// The hit, for an eager stream. It records no event: only this heap's stream gets the block.
  ///
  /// A new stream with an old handle must miss. It may be in a context that the pool has never seen, and
  /// which a wait for the device would then leave out.
  CUPOOL_INLINE bool try_deallocate(CUstream stream, void* pointer) noexcept {
    unsigned long long id = 0;
    return try_get_id(stream, id) && try_deallocate_known(stream, id, pointer);
  }

  CUPOOL_INLINE bool try_deallocate_sync(void* pointer) noexcept {
    const unsigned seat = own_seat();
    locked_heap* const to = directory_.synchronous(seat);
    if (CUPOOL_UNLIKELY(to == nullptr)) return false;
    const hit_lock lock{*to};
    block* const item = find_simple_block(to->blocks(), pointer);
    if (CUPOOL_UNLIKELY(item == nullptr)) return false;
    gauge_.remove(seat, item->live_size());
    to->blocks().stash(*item);
    return true;
  }

  CUPOOL_SLOW_PATH void deallocate_on_miss(CUstream stream, bool known_eager, void* pointer,
                                           std::size_t bytes) noexcept;

  live_gauge gauge_;
  heap_directory directory_;
  std::unique_ptr<cache_state> state_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE

#ifndef CUPOOL_COMPILED
#include <cupool/detail/cache/block_cache.ipp>
#endif
