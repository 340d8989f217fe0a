// The values that pass through the cache's facade.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cupool/detail/base/extent.hpp>
#include <cupool/errors.hpp>
#include <functional>
#include "../backing/waiting.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

struct block;
struct segment;

/// What a pool's properties mean to its cache.
struct cache_settings {
  /// If false, each block outside a capture takes the uncached path.
  bool caching = true;
  /// At first, the limit on all segments together.
  std::size_t limit = SIZE_MAX;
  bool source_has_limit = true;
  /// At first, the limit on the segments that stay when they are idle.
  std::size_t threshold = SIZE_MAX;
  /// What the source keeps ready from the start.
  std::size_t initial_size = 0;
  bool shareable = false;
};

using out_of_memory_handler = std::function<bool(const out_of_memory&)>;

/// What counts against a pool's limit, which is `capacity`.
struct limit_reading {
  std::size_t capacity;
  std::size_t charged;
  std::size_t in_cache;
};

/// A hold for someone outside the cache, such as another process. Only the cache may look at the two records.
struct loan {
  block* item;
  segment* parent;
  std::uintptr_t segment_base;
  std::size_t segment_size;
  std::uint64_t segment_id;  ///< Never repeats within a pool.
  bool uncached;             ///< The segment has only this block, and goes back to the source after it.
};

/// Something outside the cache that keeps its memory, such as a channel to another process.
struct reclaimer {
  enum class occasion {
    miss,
    exhaustion_or_trim,
    released_pages,  ///< Their memory is free only once no other process maps them.
  };

  virtual ~reclaimer() = default;

  /// Gives back what it can without waiting, and says whether more may follow soon. Runs with no lock held.
  virtual bool reclaim(occasion why) noexcept = 0;
};

/// How far a trim goes.
enum class trim_depth {
  at_once,     ///< It waits for nothing.
  finished,    ///< It releases only finished memory. Plain allocations wait for the device even so.
  everything,  ///< It waits for the work on freed memory, and so can invalidate a capture.
};

/// The other pools that take from the same memory. No lock is held during these calls.
struct neighbours {
  /// Returns what it can of the pools that have ended.
  virtual void sweep_ended(waiting for_users) noexcept = 0;

  /// False if the machine would not have `bytes` even with all that is not live, in this pool and in the
  /// others.
  virtual bool could_make_room(std::size_t bytes) noexcept = 0;

  /// Makes the others release `bytes`, or at the greatest depth all that is idle. Says whether any did.
  virtual bool make_way(std::size_t bytes, trim_depth depth) noexcept = 0;

 protected:
  ~neighbours() = default;
};

/// Maps the segments of requests that have found no room, with host memory on top. No lock is held during
/// these calls.
struct overflow_mapper {
  struct mapped {
    std::uintptr_t base = 0;  ///< Zero if there is no room.
    std::size_t host_bytes = 0;
  };

  /// At most `room` of the `bytes` may be device memory. The pool's source releases the result.
  virtual mapped map(std::size_t bytes, std::size_t room) = 0;
  /// Makes some of the host memory from `address` up device memory, but no more than `room`, and says how
  /// much. No work uses it. If this throws, it has moved none.
  virtual std::size_t move_to_device(std::uintptr_t address, std::size_t room) = 0;

 protected:
  ~overflow_mapper() = default;
};

/// Follows which addresses lie in a pool's segments. Pages that move are removed, and then added elsewhere.
/// It is called under the pool's mutex, so it must neither block nor call the pool.
struct segment_observer {
  virtual void added(extent span, bool for_small_blocks) noexcept = 0;
  virtual void removed(extent span) noexcept = 0;
  virtual void repurposed(extent span, bool for_small_blocks) noexcept = 0;
  /// More of those addresses have no device memory behind them, or fewer.
  virtual void count_off_device(std::ptrdiff_t change) noexcept = 0;

 protected:
  ~segment_observer() = default;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
