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
    const ledger::selection donors = collect_some(attempt_.lock);
    if (attempt_.in_capture()) graph_set::accept_handovers(own(), *wanted_.stream);
    if (void* found = take()) return found;

    const std::size_t size = next_segment_size(cache_, own(), wanted_.padded());
    for (account* donor : donors) {
      if (void* found = adopt_from(static_cast<stream_heap&>(*donor), size)) return found;
    }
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
    if (void* found = scavenge(own())) return found;
    for (stream_heap& donor : cache_.heaps.all()) {
      if (&donor == &own() || donor.role == heap_role::lane) continue;
      if (void* found = scavenge(donor)) return found;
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
    heap& blocks = from.blocks();
    if (const block* found = blocks.take(wanted_.size(), wanted_.alignment)) return found->pointer();
    block* const gap = blocks.best_fit(wanted_.size(), wanted_.alignment);
    if (gap == nullptr || (gap->parent->idle() && can_return(from, *gap->parent))) return nullptr;
    return blocks.take_from(*gap, wanted_.size(), wanted_.alignment).pointer();
  }

  /// If so, the source can put an idle segment to better use than a split would.
  static bool can_return(const stream_heap& owner, const segment& idle) noexcept CUPOOL_LOCKED {
    if (owner.role == heap_role::lane || idle.export_count != 0) return false;
    return owner.role != heap_role::stream || owner.stream_takes_returns();
  }

  /// Moves the segment of `gap` to the request's heap, and serves the request from it.
  void* move_and_take(stream_heap& donor, block& gap) CUPOOL_LOCKED CUPOOL_REQUIRES(donor.lock) {
    stream_heap& to = own();
    CUPOOL_ASSERT(&donor != &to &&
                  donor.has_finished_with(*gap.parent));  // Only finished memory changes heaps.
    const heap_lock lock{to};
    to.blocks().adopt(*gap.parent);
    donor.has_donated = true;
    return to.blocks().take_from(gap, wanted_.size(), wanted_.alignment).pointer();
  }

  /// A heap that is in use keeps its last small segment: passing that to and fro would save next to nothing.
  static bool can_spare(const stream_heap& donor, const segment& idle) noexcept CUPOOL_LOCKED {
    return !donor.missed_after_donating || idle.kind != segment_kind::small ||
           donor.owned_bytes(segment_kind::small) > idle.size;
  }

  /// Whether the request may have `gap`, of another heap, with all of its segment.
  bool may_adopt(const stream_heap& donor, const block& gap, std::size_t size) const CUPOOL_LOCKED {
    const segment& parent = *gap.parent;
    if (parent.transient || parent.kind != wanted_kind()) return false;
    if (attempt_.in_capture()) return parent.idle() && parent.size <= largest_adoption_factor * size;
    if (parent.idle()) {
      return parent.kind == segment_kind::small ? can_spare(donor, parent) : parent.size == size || parent.export_count != 0;
    }
    // The donor's frees of the other blocks will all be misses, so its stream should be gone.
    const bool abandoned = donor.role != heap_role::synchronous && donor.allowance == 0 && !donor.missed_after_donating;
    return abandoned || has_surplus(cache_);
  }

  /// Takes over a finished segment of `donor`, in place of a new one of `size`.
  void* adopt_from(stream_heap& donor, std::size_t size) CUPOOL_LOCKED {
    if (&donor == &own() || donor.owned_bytes(wanted_kind()) == 0) return nullptr;
    bool wants_poll = false;
    if (void* found = adopt_finished(donor, size, wants_poll)) return found;
    if (!wants_poll) return nullptr;
    poll_fences(donor);
    return adopt_finished(donor, size, wants_poll);
  }

  /// Sets `wants_poll` if a segment might do, but for a fence that was pending at the last poll.
  void* adopt_finished(stream_heap& donor, std::size_t size, bool& wants_poll) CUPOOL_LOCKED {
    const heap_lock lock{donor};
    heap& blocks = donor.blocks();
    const auto usable = [&](const block* gap) CUPOOL_LOCKED CUPOOL_REQUIRES(donor.lock) {
      if (gap == nullptr || !may_adopt(donor, *gap, size)) return false;
      if (blocks.stamp_of(*gap) > donor.fences.fenced()) return false;  // Spares the walk of its segment.
      const std::uint64_t stamp = donor.newest_stamp_in(*gap->parent);
      wants_poll = wants_poll || stamp <= donor.fences.fenced();
      return stamp <= donor.fences.completed();
    };
    block* const best = blocks.best_fit(wanted_.size(), wanted_.alignment);
    if (best == nullptr) return nullptr;
    if (usable(best)) return move_and_take(donor, *best);

    std::size_t tries = segments_tried_per_donor;
    for (segment& idle : blocks.idle_segments()) {
      if (fits(idle.first()) && usable(&idle.first())) return move_and_take(donor, idle.first());
      if (--tries == 0) break;
    }
    // The best fit is often the block that was freed last, which may never be fenced.
    if (!has_surplus(cache_)) return nullptr;
    for (tries = std::min(segments_tried_per_donor, donor.segments().size()); tries > 0; --tries) {
      const segment& next = blocks.next_segment();
      block* const gap = next.free_bytes >= wanted_.size() ? next.find_block([&](const block& b) { return fits(b); }) : nullptr;
      if (usable(gap)) return move_and_take(donor, *gap);
    }
    return nullptr;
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

  /// Returns idle segments that are of no use to the request, so that the source can serve it from them.
  void make_way(const ledger::selection& donors, std::size_t size) CUPOOL_LOCKED {
    const std::size_t most = budget(cache_);
    const bool over_budget = cache_.heaps.books().claims() > most;
    std::size_t finished = 0;
    for (account* entry : donors) {
      auto& donor = static_cast<stream_heap&>(*entry);
      if (!over_budget || !has_idle_segments(donor)) continue;
      poll_fences(donor);
      finished += give_back(attempt_.lock, donor, nullptr, [&](segment& idle) CUPOOL_LOCKED { return can_spare(donor, idle); });
    }
    // Below the pool's peak, keeping its own costs little memory and saves the next miss.
    const segment_store& store = cache_.store;
    if (wanted_kind() == segment_kind::large && (size > most || store.bytes() + size > store.peak_bytes() || size > store.room_below_threshold())) {
      give_back(attempt_.lock, own(), attempt_.eager_heap(), [&](segment& idle) { return size > most || idle.kind == segment_kind::large; });
    }
    if (finished > most / overdraft_divisor) attempt_.await_releases();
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
