// Supply from plain allocations. Each is a run: free memory joins only within one, one live block keeps all
// of it, and freeing it waits for the whole device.
//
// No run may span two allocations, which the simulated driver checks.
#pragma once

#include <algorithm>
#include <vector>

#include "run_supplier.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class plain_supplier : public run_supplier {
 public:
  explicit plain_supplier(cache_core& cache) noexcept : run_supplier{cache} {}

  bool reserve(pool_lock& lock, std::size_t bytes) override CUPOOL_LOCKED {
    if (bytes > largest_request) return false;
    const std::size_t needed =
        std::min(round_up(bytes, block_spacing), cache_.store.room() / block_spacing * block_spacing);
    return needed == 0 || (initial_ = add_allocation(lock, needed, round_up(needed, zone))) != 0;
  }

  void* supply_at_exhaustion(attempt& current) override CUPOOL_LOCKED {
    // The last allocation that fits a limit may end between two places for a block.
    run_request wanted{current, *this, current.wanted.padded(), pressure::exhaustion};
    if (void* found = serve(wanted)) return found;
    if (void* found = heap_search{current}.scavenge()) return found;
    sweep_all(cache_);
    if (void* found = wanted.take(fit::at_a_pinch)) return found;  // Another thread may have just freed it.
    // Freeing waits for the whole device, so it is left undone if the limit would have no room even then.
    const std::size_t lacking = saturating_minus(wanted.size, cache_.store.room());
    if (current.lock.may_wait == waiting::forbidden || bytes_of(unused_allocations(SIZE_MAX)) < lacking)
      return nullptr;
    for (std::vector<free_stretch> unused;
         !(unused = unused_allocations(lacking != 0 ? lacking : wanted.size)).empty();) {
      give_back_stretches(current.lock, unused);
      current.await_releases();
      if (void* found = serve(wanted)) return found;
    }
    return nullptr;
  }

  void release(pool_lock& lock, std::size_t bytes, waiting for_device) override CUPOOL_LOCKED {
    if (bytes == 0) return;
    sweep_all(cache_);
    if (for_device == waiting::allowed) give_back_stretches(lock, unused_allocations(bytes));
    lock.flush();
  }

  [[nodiscard]] bool keeps_memory() override CUPOOL_LOCKED { return !unused_allocations(1).empty(); }

 protected:
  [[nodiscard]] fit judge(const run_request& wanted,
                          const block& roomy) const noexcept override CUPOOL_LOCKED {
    const extent allocation = roomy.parent->allocation;
    const bool would_pin =
        wanted.kind() == segment_kind::small && allocation.size > largest_padded_allocation;
    return would_pin && allocation.base != initial_ ? fit::at_a_pinch : fit::good;
  }

  bool grow(run_request& wanted, growth how) override CUPOOL_LOCKED {
    const std::size_t exact = round_up(wanted.size, zone);
    if (how == growth::within_headroom && (wanted.kind() != segment_kind::small || exact > headroom(wanted)))
      return false;
    if (exact > headroom(wanted)) slack_.note_misfit(wanted.size);
    const bool pads = how == growth::whatever_it_takes && !wanted.exhausted;
    const bool added =
        add_allocation(wanted.current.lock, wanted.size, pads ? padded_size_for(wanted) : exact) != 0;
    wanted.current.find_heap_again();
    return added;
  }

  /// Of `wanted` bytes, or else of `needed`. Zero if there is no room.
  std::uintptr_t add_allocation(pool_lock& lock, std::size_t needed, std::size_t wanted) CUPOOL_LOCKED {
    const profiler_range range{"grow"};
    segment_store::map::node_type record = cache_.store.blank();
    const auto acquire = [&](std::size_t bytes) CUPOOL_LOCKED {
      if (bytes > cache_.store.room()) return extent{};
      const segment_store::transit counted{cache_.store, bytes};
      return extent{lock.unlocked([&] { return cache_.source->acquire(bytes, nullptr); }), bytes};
    };
    extent made = acquire(wanted);
    if (made.base == 0 && wanted != needed) made = acquire(needed);
    if (made.base == 0) return 0;
    ++cache_.store.source_calls;
    largest_ = std::max(largest_, made.size);
    record.mapped().allocation = made;
    add_to_commons(lock, std::move(record), made);
    return made.base;
  }

  /// Those that are all free in the commons, the largest first, until they make `enough`.
  [[nodiscard]] std::vector<free_stretch> unused_allocations(std::size_t enough) const CUPOOL_LOCKED {
    std::vector<free_stretch> all, found;
    stream_heap& commons = cache_.heaps.commons();
    const heap_lock lock{commons};
    all = stretches_of(commons, 0, 1);
    for (auto next = all.rbegin(); next != all.rend() && enough != 0; ++next) {
      if (next->span.size != next->within->parent->allocation.size) continue;
      enough = saturating_minus(enough, found.emplace_back(*next).span.size);
    }
    return found;
  }

 private:
  bool is_short(run_request& /*wanted*/) override CUPOOL_LOCKED { return true; }

  [[nodiscard]] std::size_t padded_size_for(const run_request& wanted) const noexcept CUPOOL_LOCKED {
    const segment_store& store = cache_.store;
    const std::size_t needed = wanted.size;
    std::size_t padded = std::min(store.bytes() / steps_in_growth, largest_padded_allocation);
    padded -= padded % needed;  // More requests of this size could not use the rest.
    // Sizes that keep growing would leave an allocation behind at each step, so a large one doubles if much
    // is free.
    if (needed > std::min(largest_, largest_page))
      padded = std::max(padded,
                        std::min(2 * needed, saturating_minus(store.bytes() + needed, live_bytes(wanted))));
    return round_up(std::max(needed, std::min(padded, store.room() / segments_in_room)), zone);
  }

  std::uintptr_t initial_ CUPOOL_POOL_GUARDED =
      0;  ///< The allocation of the initial size, which is for all blocks.
  std::size_t largest_ CUPOOL_POOL_GUARDED = 0;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
