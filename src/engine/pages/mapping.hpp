// Filling a hole with free pages that move there, and with new ones.
//
// This relies on two facts about driver 580, which test/core/pages.cpp pins on a GPU: mapping and unmapping
// do not wait for running work, and one stream can use a page through two addresses in turn.
#pragma once

#include <list>
#include <utility>
#include <vector>

#include "../../driver/profiler.hpp"
#include "../core/commons.hpp"
#include "aliases.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// What the threshold leaves for new pages below `limit`, beside those that other threads are mapping.
inline std::size_t room_for_pages(const cache_core& cache, std::size_t limit) noexcept CUPOOL_LOCKED {
  const segment_store& store = cache.store;
  return std::min(saturating_minus(limit, store.counted_bytes()),
                  saturating_minus(store.room_below_threshold(), store.transit_bytes())) /
         zone * zone;
}

/// One call to the page map. The pages that move are withheld and out of the store meanwhile, and a failure
/// puts them back as they were. The new ones go to the commons.
class page_mapping {
 public:
  page_mapping(pool_lock& lock, alias_list& aliases, std::size_t new_bytes,
               std::size_t page_size) CUPOOL_LOCKED : lock_{lock},
                                                      cache_{lock.cache},
                                                      pages_{*cache_.can.remapper},
                                                      aliases_{aliases},
                                                      order_{{}, new_bytes, page_size} {}
  page_mapping(const page_mapping&) = delete;
  page_mapping& operator=(const page_mapping&) = delete;
  ~page_mapping() CUPOOL_UNANALYSED {
    for (segment* run : moving_) put_back(*run, run->base);
    for (block* item : kept_) drop_hold(*item);
  }

  [[nodiscard]] std::size_t bytes() const noexcept { return order_.bytes(); }

  /// Keeps a free block from other threads until the end.
  void keep(stream_heap& owner, block& roomy) CUPOOL_LOCKED CUPOOL_REQUIRES(owner.lock) {
    kept_.push_back(&roomy);
    owner.blocks().withhold_free(roomy);
    add_hold(roomy);
  }

  /// Adds free pages to those that move. Their heap's stream can use them at the new address at once, since
  /// both addresses are the same memory. Their stamps go with them, and keep them from other heaps.
  void move(stream_heap& owner, const free_stretch& pages) CUPOOL_LOCKED CUPOOL_REQUIRES(owner.lock) {
    moving_.reserve(moving_.size() + 1);
    order_.moved.push_back(pages.span);
    left_behind_.emplace_back();
    segment& run = isolate(cache_, owner, *pages.within, pages.span);
    owner.blocks().withhold(run);
    cache_.store.begin_return(run);
    moving_.push_back(&run);
  }

  /// Maps from the start of a hole, or with zero anywhere. `claimed` is told where, under the mutex and
  /// before the driver is called, so that the next thread maps right above. False if there is no room.
  template <class Claimed>
  bool run(std::uintptr_t base, Claimed claimed) CUPOOL_LOCKED {
    const profiler_range range{"map pages"};
    segment_store::map::node_type record = cache_.store.blank();
    {
      const segment_store::transit counted{cache_.store, order_.new_bytes};
      if (base == 0 || !pages_.addresses.claim({base, bytes()}))
        base = pages_.addresses.claim_anywhere(bytes());
      if (base == 0)
        base = lock_.unlocked([&] { return pages_.addresses.claim_there_or_anywhere({0, bytes()}); });
      if (base == 0) return false;
      claimed(extent{base, bytes()});
      if (!lock_.unlocked([&] { return pages_.fill(base, order_); }))
        return ++cache_.store.refused_mappings, false;
    }
    for (segment* run : std::exchange(moving_, {})) {
      const std::size_t size = run->size;
      left_behind_.front() = {run->span(), &owner_of(*run), run->newest_zone_stamp()};
      aliases_.add(left_behind_);
      put_back(*run, base);
      base += size;
    }
    if (order_.new_bytes != 0) add_to_commons(lock_, std::move(record), {base, order_.new_bytes});
    return true;
  }

 private:
  void put_back(segment& run, std::uintptr_t base) noexcept CUPOOL_LOCKED {
    segment_store::map::node_type record = cache_.store.recall(run);
    heap::relocate(run, base);
    restore_run(cache_, std::move(record));
  }

  pool_lock& lock_;
  cache_core& cache_;
  page_map& pages_;
  alias_list& aliases_;
  page_order order_;
  std::vector<block*> kept_;
  std::vector<segment*> moving_;
  std::list<page_alias> left_behind_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
