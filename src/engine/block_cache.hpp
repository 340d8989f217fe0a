// The engine's facade: all of a pool's cache but its hits. Nothing outside this folder includes any other
// header of it.
#pragma once

#include <cupool/detail/hit/stream_caches.hpp>
#include <cupool/properties.hpp>
#include <cupool/snapshot.hpp>
#include <memory>

#include "../backing/waiting.hpp"
#include "terms.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class memory_source;
class scratch_group;
struct engine;

/// Thread-safe. Everywhere here, a null stream means a synchronous call.
class block_cache {
 public:
  block_cache(stream_caches& hits, std::unique_ptr<memory_source> source, const cache_settings& settings,
              neighbours& others);
  block_cache(const block_cache&) = delete;
  block_cache& operator=(const block_cache&) = delete;
  ~block_cache();

  [[nodiscard]] memory_source& source() const noexcept;

  /// Takes any size but zero, and throws `out_of_memory`.
  void* allocate_on_miss(CUstream stream, std::size_t bytes, std::size_t alignment);
  /// Null where that would wait or throw `out_of_memory`.
  void* try_allocate_on_miss(CUstream stream, std::size_t bytes, std::size_t alignment);
  /// Null where either would take the steps of exhaustion.
  void* allocate_if_room(CUstream stream, std::size_t bytes, std::size_t alignment, waiting for_work);
  /// For a request that has thrown: a block of all the device memory that can be had, and host memory for the
  /// rest. It can wait for the device. Null if `mapper` has no room.
  void* allocate_overflow(CUstream stream, std::size_t bytes, std::size_t alignment, overflow_mapper& mapper);
  /// Whether any segment has host memory.
  [[nodiscard]] bool has_overflow() const;
  /// Replaces it with device memory, as far as there is room. Follows a wait for the device.
  void end_overflow(overflow_mapper& mapper);
  /// `bytes` serves only to describe an invalid free.
  void deallocate_on_miss(CUstream stream, bool known_eager, void* pointer, std::size_t bytes) noexcept;

  /// The miss of `stream_caches::try_deallocate_loosely`.
  void deallocate_loosely(unsigned long long id, void* pointer) noexcept;
  /// Records a context fence if much memory waits for one, and no announced capture is open.
  void fence_loose_memory();

  /// Of the live block that starts there. False if there is none.
  bool set_tag(const void* pointer, block_tag tag) noexcept;

  [[nodiscard]] bool can_resize() const noexcept;

  /// Changes a live block's size in the order of `stream`, with its contents and without copying all of them.
  /// False if it cannot. Even then, or if it throws, the block may have moved, which `pointer` shows. It has
  /// no tag.
  bool resize(CUstream stream, void*& pointer, std::size_t bytes);

  /// Null if this pool's graphs cannot share memory.
  [[nodiscard]] std::shared_ptr<scratch_group> make_group();
  /// Throws `std::invalid_argument` unless `stream` captures, and that capture has not allocated yet.
  void join_group(const std::shared_ptr<scratch_group>& group, CUstream stream);

  // These three throw `std::invalid_argument` unless the memory is inside a live block.
  void record_use(const void* pointer, CUstream stream);
  void record_stream(const void* pointer, CUstream stream);
  loan lend(const void* pointer, std::size_t bytes);

  // These two are for a live block whose free has begun above the cache, and outside a capture.
  /// Does now what its free would do about the streams from `record_stream`.
  void hold_for_recorded_streams(const void* pointer) noexcept;
  /// Whether a graph, a process or any stream but that one may use it, as far as the cache was told. Never
  /// blocks.
  [[nodiscard]] bool has_other_users(const void* pointer, unsigned long long stream_id);

  /// Makes a running loan take one more `end_loan`. Its block may have been freed.
  void lend_again(const loan& running) noexcept;
  /// The borrower's work on the block must have ended.
  void end_loan(const loan& ended) noexcept;
  /// Keeps the segment of a running loan from the source, though not from reuse, until as many `end_export`.
  void begin_export(const loan& running) noexcept;
  void end_export(const loan& earlier) noexcept;
  void add_reclaimer(std::weak_ptr<reclaimer> added);
  /// Asks them, and waits about a second at most.
  void await_reclaimers(reclaimer::occasion why);

  /// Whether `pointer` lies in a segment.
  [[nodiscard]] bool spans(const void* pointer) const;
  /// Whether it lies in a live block.
  [[nodiscard]] bool owns(const void* pointer) const;
  /// Whether a live block starts there.
  [[nodiscard]] bool has_block_at(const void* pointer) const;

  /// Whether a block starts there that is live, or is freed and still has a hold.
  [[nodiscard]] bool is_taken(const void* pointer) const;
  void set_observer(segment_observer* observer);

  /// No allocation takes the live bytes beyond it from now on. Waits for no work.
  void set_limit(std::size_t bytes);
  [[nodiscard]] std::size_t limit() const;
  /// Whether it may have more than its limit.
  [[nodiscard]] bool is_metered() const noexcept;
  /// Adds a limit on growth alone. A pool that has more goes on using it, until a trim shrinks it.
  void set_capacity(std::size_t bytes);
  /// The lower of the two.
  [[nodiscard]] std::size_t capacity() const;
  /// Whether that has room for `bytes` beside the live blocks.
  [[nodiscard]] bool could_ever_fit(std::size_t bytes) const;
  /// Counts memory from elsewhere against the limit, if there is room. Waits for no work.
  [[nodiscard]] bool charge(std::size_t bytes);
  /// The same while the cache's own memory takes no room.
  [[nodiscard]] bool charge_in_place_of_cache(std::size_t bytes) noexcept;
  [[nodiscard]] limit_reading read_limit() const;
  /// Like `charge` for what `acquire` gets, which says false if the machine has no room. The pool gives up
  /// all that it can for that, asks its handler, and at last throws `out_of_memory`.
  void charge_for(std::size_t bytes, const std::function<bool()>& acquire);
  void discharge(std::size_t bytes) noexcept;

  void set_threshold(std::size_t bytes);
  void set_handler(out_of_memory_handler handler);
  void trim_to(std::size_t bytes, trim_depth depth);

  /// Waits for all work in every context. Invalidates any open capture.
  void wait_for_device();

  /// For a pool that nobody can use any more. Returns what it can, and says whether the cache can be
  /// destroyed. Blocks that were never freed stay allocated, as they do when a driver pool is destroyed.
  /// Needs a `driver_scope`.
  bool wind_down(waiting for_users);

  /// Takes back what has become free, as far as the driver will say. The three calls below do not.
  void refresh();
  [[nodiscard]] pool_statistics statistics() const;
  [[nodiscard]] pool_snapshot snapshot() const;
  /// Makes no driver call.
  [[nodiscard]] std::size_t live_bytes() const;

  /// Walks every record, and throws `std::logic_error` with the first rule that is broken.
  void validate() const;

 private:
  friend struct cache_probe;  // For the cache's own tests.

  std::unique_ptr<engine> state_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
