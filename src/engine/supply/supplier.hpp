// The part of the engine that gets a heap more memory. There is one for each sort of source.
#pragma once

#include "attempt.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// How hard a miss tries. At exhaustion it gives up speed for room, and takes no more than it must.
enum class pressure { none, exhaustion };

enum class block_growth { done, no_room, better_copied };

/// No call waits for the user's work unless it says so. All but `forget_peak` and `keeps_memory` can release
/// the pool's mutex.
class supplier {
 public:
  virtual ~supplier() = default;

  /// Gets a new pool its initial size, for any stream to take. False if there is no room.
  virtual bool reserve(pool_lock& lock, std::size_t bytes) CUPOOL_LOCKED = 0;

  /// For a request that its own heap cannot serve. Null if the pool or the machine is full.
  virtual void* supply(attempt& current, const ledger::selection& donors) CUPOOL_LOCKED = 0;

  /// After that has failed, and every heap has been polled. Releasing plain allocations waits for the device,
  /// if the lock allows that.
  virtual void* supply_at_exhaustion(attempt& current) CUPOOL_LOCKED = 0;

  /// Adds the request's bytes to a live block in a run. Sets `item` and `pointer` if the block moves.
  virtual block_growth grow_block(attempt& /*current*/, block*& /*item*/, void*& /*pointer*/,
                                  pressure /*how*/) CUPOOL_LOCKED {
    return block_growth::better_copied;
  }

  // Idle segments go back to the source without a supplier. These are for the free memory of runs.

  /// Gives the machine at least `bytes`, as far as they have finished.
  virtual void release(pool_lock& /*lock*/, std::size_t /*bytes*/, waiting /*for_device*/) CUPOOL_LOCKED {}

  /// Whether the commons has anything that `release` could give, or any address is yet to be unmapped.
  [[nodiscard]] virtual bool keeps_memory() CUPOOL_LOCKED { return false; }

  /// After a trim, the old peak says nothing about what the program needs.
  virtual void forget_peak() noexcept CUPOOL_LOCKED {}

  /// For a threshold that may have been lowered.
  virtual void fit_threshold(pool_lock& /*lock*/) CUPOOL_LOCKED {}

  /// After a free, while the store's `runs_must_shrink`.
  virtual void shrink_after_free(pool_lock& /*lock*/, extent /*freed*/,
                                 waiting /*for_work*/) noexcept CUPOOL_LOCKED {}
};

}  // namespace detail
CUPOOL_END_NAMESPACE
