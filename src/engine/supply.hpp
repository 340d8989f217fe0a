// Finding memory in the request's heap, in other heaps or at the source, without waiting for anybody's work.
#pragma once

#include "groups.hpp"
#include "page_supply.hpp"
#include "search.hpp"
#include "uncached.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class supply {
 public:
  explicit supply(attempt& current) noexcept CUPOOL_LOCKED
      : attempt_{current},
        cache_{current.cache},
        wanted_{current.wanted},
        search_{current},
        had_holds_{cache_.heaps.books().held_bytes != 0} {}

  /// The usual miss. Null if the pool or the machine is full.
  void* find_or_grow() CUPOOL_LOCKED {
    own().missed_after_donating = own().has_donated;
    const ledger::selection donors = collect_some(attempt_.lock);
    if (attempt_.in_capture()) graph_set::accept_handovers(own(), *wanted_.stream);
    if (void* found = is_cramped() ? nullptr : take()) return found;
    if (void* found = allocate_for_group(attempt_)) return found;

    const std::size_t size = next_segment_size(cache_, own(), wanted_.padded());
    if (cache_.runs == nullptr || wanted_.kind() == segment_kind::small) {
      for (account* donor : donors) {
        if (void* found = search_.adopt_from(static_cast<stream_heap&>(*donor), size)) return found;
      }
    }
    if (void* found = from_runs(size, page_supply::pressure::none)) return found;
    if (!attempt_.turns_to_driver_pool()) return nullptr;
    make_way(donors, size);
    for (std::size_t asked = size;;
         asked = std::max(wanted_.padded(), round_up(asked / retry_divisor, granule))) {
      if (void* found = grow(asked)) return found;
      if (asked == wanted_.padded()) return nullptr;
    }
  }

  /// Gives up speed for room: any free block will do, and everything idle goes back to the source.
  void* search_everywhere() CUPOOL_LOCKED {
    if (stream_heap* const eager = attempt_.eager_heap()) attempt_.lock.fence(*eager);
    attempt_.flush();
    for (stream_heap& item : cache_.heaps.all()) {
      poll_fences(item);
      request_fence(item);
    }
    collect(attempt_.lock);
    if (void* found = from_runs(wanted_.padded(), page_supply::pressure::exhaustion)) return found;
    if (void* found = search_.scavenge(own())) return found;
    for (stream_heap& donor : cache_.heaps.all()) {
      if (&donor == &own() || donor.role == heap_role::lane) continue;
      if (void* found = search_.scavenge(donor)) return found;
    }

    give_back_finished(attempt_.lock);
    give_back(attempt_.lock, own(), attempt_.eager_heap(), [](segment&) { return true; });
    if (cache_.plain != nullptr) {
      release_allocations_for(attempt_.lock, wanted_.padded());
      attempt_.await_releases();
      return from_runs(wanted_.padded(), page_supply::pressure::exhaustion);
    }
    release_pages(attempt_.lock, SIZE_MAX);
    attempt_.await_releases();
    if (!cache_.has_driver_pool()) return from_runs(wanted_.padded(), page_supply::pressure::exhaustion);
    set_scraps_aside(cache_, wanted_.padded());
    return grow(wanted_.padded());
  }

 private:
  [[nodiscard]] stream_heap& own() const noexcept { return attempt_.own_heap(); }

  void* from_runs(std::size_t size, page_supply::pressure how) CUPOOL_LOCKED {
    return cache_.runs != nullptr ? page_supply{attempt_, size, how}.serve() : nullptr;
  }

  /// Whether a producer has so little that it would keep asking its consumer's fences for the same few
  /// blocks.
  [[nodiscard]] bool is_cramped() const CUPOOL_LOCKED {
    if (!had_holds_ || attempt_.eager_heap() == nullptr || wanted_.kind() != segment_kind::small)
      return false;
    const std::size_t enough = std::min(largest_small_segment, wanted_.size() * most_blocks_in_segment);
    if (own().owned_bytes(segment_kind::small) >= enough || has_surplus(cache_)) return false;
    stream_heap& producer = own();
    const heap_lock lock{producer};
    return producer.blocks().allocations() >= most_blocks_in_segment;
  }

  void* take() CUPOOL_LOCKED {
    stream_heap& from = own();
    const heap_lock lock{from};
    heap& blocks = from.blocks();
    if (const block* found = blocks.take(wanted_.size(), wanted_.alignment)) return found->pointer();
    block* const gap = blocks.best_fit(wanted_.size(), wanted_.alignment);
    if (gap == nullptr || (gap->parent->idle() && !gap->parent->is_run && can_return(from, *gap->parent)))
      return nullptr;
    return blocks.take_from(*gap, wanted_.size(), wanted_.alignment).pointer();
  }

  /// If so, the source can put an idle segment to better use than a split would.
  static bool can_return(const stream_heap& owner, const segment& idle) noexcept CUPOOL_LOCKED {
    if (owner.role == heap_role::lane || idle.export_count != 0) return false;
    return owner.role != heap_role::stream || owner.stream_takes_returns();
  }

  /// Returns idle segments that are of no use to the request, so that the source can serve it from them.
  void make_way(const ledger::selection& donors, std::size_t size) CUPOOL_LOCKED {
    const std::size_t most = budget(cache_);
    const bool over_budget = cache_.heaps.books().claims() > most;
    std::size_t finished = 0;
    for (account* entry : donors) {
      auto& donor = static_cast<stream_heap&>(*entry);
      if (!over_budget || !has_idle_segments(donor)) continue;
      poll_fences(donor);
      finished += give_back(attempt_.lock, donor, nullptr,
                            [&](segment& idle) CUPOOL_LOCKED { return can_spare(donor, idle); });
    }
    // Below the pool's peak, keeping its own costs little memory and saves the next miss.
    const segment_store& store = cache_.store;
    if (wanted_.kind() == segment_kind::large &&
        (size > most || store.bytes() + size > store.peak_bytes() || size > store.room_below_threshold())) {
      give_back(attempt_.lock, own(), attempt_.eager_heap(),
                [&](segment& idle) { return size > most || idle.kind == segment_kind::large; });
    }
    if (finished > most / overdraft_divisor) attempt_.await_releases();
  }

  void* grow(std::size_t size) CUPOOL_LOCKED {
    attempt_.flush();  // What is going back makes room.
    if (is_too_large_to_cache(attempt_)) return allocate_uncached(attempt_);
    size = std::min(
        {size, cache_.store.room(), attempt_.in_capture() ? size : cache_.store.room_below_threshold()});
    return attempt_.add_segment(wanted_.kind(), std::max(wanted_.padded(), size / granule * granule));
  }

  attempt& attempt_;
  cache_state& cache_;
  const request& wanted_;
  heap_search search_;
  const bool had_holds_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
