// Making a free block of a wanted size in a heap, by moving its free pages into a hole and adding new ones.
#pragma once

#include "attempt.hpp"
#include "page_release.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// What the limit and the threshold leave for new pages, beside those that other threads are mapping.
inline std::size_t room_for_pages(const cache_state& cache) noexcept CUPOOL_LOCKED {
  return std::min(cache.store.room(),
                  saturating_minus(cache.store.room_below_threshold(), cache.store.transit_bytes())) /
         zone * zone;
}

/// `peak` is the pool's live peak.
inline std::size_t page_size_for(const cache_state& cache, std::size_t peak) noexcept CUPOOL_LOCKED {
  return page_size_within(std::min(peak / pages_in_peak, cache.store.capacity / pages_in_capacity));
}

/// Gives memory that has just been made to the heap that `home` names, which may release the mutex. If that
/// throws, the memory goes back.
template <class Home>
void add_new_run(pool_lock& lock, segment_store::map::node_type record, extent made,
                 Home home) CUPOOL_LOCKED {
  cache_state& cache = lock.cache;
  record.mapped().base = made.base;
  record.mapped().size = made.size;
  try {
    stream_heap& owner = [&]() CUPOOL_LOCKED -> stream_heap& {
      const segment_store::transit counted{cache.store, made.size};
      return home();
    }();
    record.mapped().stamps.resize(zones_in(made));
    const heap_lock locked{owner};
    owner.blocks().prepare_to_add();
    join_neighbours(cache, owner, open_run(cache, owner, std::move(record)));
  } catch (...) {
    lock.unlocked([&] { cache.runs->unmap(made); });
    throw;
  }
}

/// One call to the page map. The pages that move are withheld and out of the store meanwhile, and a failure
/// puts them back as they were.
class page_mapping {
 public:
  page_mapping(pool_lock& lock, std::size_t new_bytes, std::size_t page_size) CUPOOL_LOCKED
      : lock_{lock},
        cache_{lock.cache},
        order_{{}, new_bytes, page_size} {}
  page_mapping(const page_mapping&) = delete;
  page_mapping& operator=(const page_mapping&) = delete;
  ~page_mapping() CUPOOL_UNANALYSED {
    for (segment* run : moving_) put_back(*run, run->base);
  }

  /// Adds free pages to those that move. Their heap's stream can use them at the new address at once, since
  /// both addresses are the same memory. Their stamps go with them, and keep them from other heaps.
  void move(stream_heap& owner, const free_stretch& pages) CUPOOL_LOCKED CUPOOL_REQUIRES(owner.lock) {
    moving_.reserve(moving_.size() + 1);
    order_.moved.push_back(pages.span);
    aliases_.emplace_back();
    segment& run = isolate(cache_, owner, *pages.within, pages.span);
    owner.blocks().withhold(run);
    cache_.store.begin_return(run);
    moving_.push_back(&run);
  }

  /// Maps from `base`, or with zero anywhere. `home` gives the heap for the new pages, once the mutex is held
  /// again. False if there is no room.
  template <class Home>
  bool run(std::uintptr_t base, Home home) CUPOOL_LOCKED {
    const profiler_range range{"map pages"};
    segment_store::map::node_type record = cache_.store.blank();
    {
      const segment_store::transit counted{cache_.store, order_.new_bytes};
      base = lock_.unlocked([&] { return claim_and_fill(base); });
    }
    if (base == 0) return false;
    for (segment* run : std::exchange(moving_, {})) {
      const std::size_t size = run->size;
      leave_alias(*run);
      put_back(*run, base);
      base += size;
    }
    if (order_.new_bytes != 0) add_new_run(lock_, std::move(record), {base, order_.new_bytes}, home);
    return true;
  }

 private:
  std::uintptr_t claim_and_fill(std::uintptr_t base) CUPOOL_UNLOCKED {
    base = cache_.pages->addresses.claim_there_or_anywhere({base, order_.bytes()});
    if (base == 0 || !cache_.pages->fill(base, order_)) return 0;
    cache_.source->note_growth();
    return base;
  }

  void leave_alias(const segment& run) noexcept CUPOOL_LOCKED {
    stream_heap& user = owner_of(run);
    aliases_.front() = {run.span(), &user, run.newest_zone_stamp()};
    user.last_return = std::max(user.last_return, aliases_.front().epoch);
    cache_.aliases.splice(cache_.aliases.end(), aliases_, aliases_.begin());
  }

  void put_back(segment& run, std::uintptr_t base) noexcept CUPOOL_LOCKED {
    segment_store::map::node_type record = cache_.store.recall(run);
    heap::relocate(run, base);
    restore_run(cache_, std::move(record));
  }

  pool_lock& lock_;
  cache_state& cache_;
  page_order order_;
  std::vector<segment*> moving_;
  std::list<page_alias> aliases_;  ///< Made ahead, so that nothing can fail once the pages have moved.
};

/// Maps a new pool's initial size, for any stream to take. False if there is no room.
inline bool reserve_pages(pool_lock& lock, std::size_t bytes) CUPOOL_LOCKED {
  cache_state& cache = lock.cache;
  if (!cache.pages->could_ever_hold(bytes)) return false;
  bytes = std::min(round_up(bytes, zone), room_for_pages(cache));
  return bytes == 0 || page_mapping{lock, bytes, page_size_for(cache, bytes)}.run(
                           0, [&]() -> stream_heap& { return cache.heaps.orphans(); });
}

}  // namespace detail
CUPOOL_END_NAMESPACE
