// Finding memory in the request's heap, in other heaps or at the source, without waiting for anybody's work.
#pragma once

#include <cupool/detail/cache/uncached.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class supply {
 public:
  explicit supply(attempt& current) noexcept
      : attempt_{current}, cache_{current.cache}, wanted_{current.wanted} {}

  /// The usual miss. Null if the pool or the machine is full.
  void* find_or_grow() CUPOOL_LOCKED {
    own().missed_after_donating = own().has_donated;
    if (void* found = take()) return found;
    const std::vector<stream_heap*> donors = collect(attempt_.lock, donors_per_miss);
    if (attempt_.in_capture()) graph_set::accept_handovers(own(), *wanted_.stream);
    if (void* found = take()) return found;

    const std::size_t size = next_segment_size(cache_, own(), wanted_.padded());
    if (cache_.store.threshold != 0) {
      for (stream_heap* donor : donors) {
        if (void* found = adopt_from(*donor, size)) return found;
      }
      make_way(donors, size);
    }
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
    const std::vector<stream_heap*> donors = collect(attempt_.lock);
    if (void* found = scavenge(own())) return found;
    for (stream_heap* donor : donors) {
      if (void* found = donor != &own() ? scavenge(*donor) : nullptr) return found;
    }

    give_back_finished(attempt_.lock);
    give_back(attempt_.lock, own(), attempt_.eager_heap(), [](segment&) { return true; });
    attempt_.await_releases();
    return grow(wanted_.padded());
  }

 private:
  [[nodiscard]] stream_heap& own() const noexcept { return attempt_.own_heap(); }
  [[nodiscard]] segment_kind wanted_kind() const noexcept { return kind_for(wanted_.padded()); }
  [[nodiscard]] bool fits(const block& item) const noexcept {
    return item.has_room(wanted_.size(), wanted_.alignment);
  }

  void* take() CUPOOL_LOCKED {
    stream_heap& from = own();
    const heap_lock lock{from};
    const block* const found = from.blocks().take(wanted_.size(), wanted_.alignment);
    return found != nullptr ? found->pointer() : nullptr;
  }

  /// Moves the segment of `gap` to the request's heap, and serves the request from it.
  void* move_and_take(stream_heap& donor, block& gap) CUPOOL_LOCKED CUPOOL_REQUIRES(donor.lock) {
    stream_heap& to = own();
    CUPOOL_ASSERT(&donor != &to &&
                  donor.has_finished_with(*gap.parent));  // Only finished memory changes heaps.
    const heap_lock lock{to};
    to.blocks().adopt(*gap.parent);
    cache_.heaps.activate(to);
    donor.has_donated = true;
    return to.blocks().take_from(gap, wanted_.size(), wanted_.alignment).pointer();
  }

  /// A heap that is in use keeps its last small segment: passing that to and fro would save next to nothing.
  static bool can_spare(const stream_heap& donor, const segment& idle) noexcept CUPOOL_LOCKED {
    return !donor.missed_after_donating || idle.kind != segment_kind::small ||
           donor.owned_bytes(segment_kind::small) > idle.size;
  }

  /// Takes over an idle segment of about `size`, or one with a gap from a heap whose stream seems to be gone.
  void* adopt_from(stream_heap& donor, std::size_t size) CUPOOL_LOCKED {
    if (&donor == &own() || donor.segments().empty()) return nullptr;
    const bool abandoned =
        donor.role != heap_role::synchronous && donor.allowance == 0 && !donor.missed_after_donating;
    if (abandoned || has_idle_segments(donor)) poll_fences(donor);

    const heap_lock lock{donor};
    for (segment& idle : donor.blocks().idle_segments()) {
      if (idle.kind == wanted_kind() && idle.size <= largest_adoption_factor * size &&
          donor.has_finished_with(idle.first()) && can_spare(donor, idle) && fits(idle.first())) {
        return move_and_take(donor, idle.first());
      }
    }
    if (!abandoned || attempt_.in_capture()) return nullptr;
    block* const gap = donor.blocks().best_fit(wanted_.size(), wanted_.alignment);
    // The gap's own stamp is the likeliest to be pending, and spares the walk of its segment.
    const bool usable = gap != nullptr && !gap->parent->idle() && donor.has_finished_with(*gap) &&
                        donor.has_finished_with(*gap->parent);
    return usable ? move_and_take(donor, *gap) : nullptr;
  }

  /// Walks every block of `donor` that this request may have.
  void* scavenge(stream_heap& donor) CUPOOL_LOCKED {
    const bool is_own = &donor == &own();
    const heap_lock lock{donor};
    for (segment& item : donor.segments()) {
      if (item.kind == segment_kind::whole) continue;
      // The source can put an idle segment to better use, and a graph would keep all of it.
      if (item.idle() && item.export_count == 0 && donor.role != heap_role::lane &&
          item.size > wanted_.padded())
        continue;
      // A graph takes only idle segments, so that each of its blocks comes from its capture.
      if (!is_own && attempt_.in_capture() && !item.idle()) continue;
      block* const gap = item.find_block([&](const block& b) { return fits(b); });
      if (gap == nullptr) continue;
      if (is_own) return donor.blocks().take_from(*gap, wanted_.size(), wanted_.alignment).pointer();
      if (donor.has_finished_with(item)) return move_and_take(donor, *gap);
    }
    return nullptr;
  }

  /// Returns idle segments that are of no use to the request. The source can remap them into the new one.
  void make_way(const std::vector<stream_heap*>& donors, std::size_t size) CUPOOL_LOCKED {
    const segment_store& store = cache_.store;
    // Below the pool's peak, keeping them costs no memory and saves the next miss.
    if (store.bytes() + size <= store.peak_bytes() && size <= store.room_below_threshold()) return;

    const std::size_t small = own().owned_bytes(segment_kind::small);
    const std::size_t large = own().owned_bytes(segment_kind::large);
    const bool any_kind =
        std::min(small, large) > std::max(kinds_compete_above, (small + large) / kinds_compete_divisor);
    std::size_t returned = give_back(attempt_.lock, own(), attempt_.eager_heap(),
                                     [&](segment& idle) { return any_kind || idle.kind == wanted_kind(); });

    for (stream_heap* donor : donors) {
      if (donor == &own()) continue;
      give_back(attempt_.lock, *donor, attempt_.eager_heap(), [&](segment& idle) CUPOOL_LOCKED {
        if (returned >= size || !can_spare(*donor, idle)) return false;
        returned += idle.size;
        return true;
      });
    }
  }

  void* grow(std::size_t size) CUPOOL_LOCKED {
    attempt_.flush();  // What is going back makes room.
    if (is_too_large_to_cache(attempt_)) return allocate_uncached(attempt_);
    size = std::min({size, cache_.store.room(), cache_.store.room_below_threshold()});
    return attempt_.add_segment(wanted_kind(), std::max(wanted_.padded(), size / granule * granule));
  }

  attempt& attempt_;
  cache_state& cache_;
  const request& wanted_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
