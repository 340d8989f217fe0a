// Searching another heap for memory, and moving it to the request's.
#pragma once

#include "attempt.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// A heap that is in use keeps its last small segment: passing that to and fro would save next to nothing.
inline bool can_spare(const stream_heap& donor, const segment& idle) noexcept CUPOOL_LOCKED {
  return !donor.missed_after_donating || idle.kind != segment_kind::small ||
         donor.owned_bytes(segment_kind::small) > idle.size;
}

/// If so, the source can put an idle segment to better use than a split would.
inline bool can_return(const stream_heap& owner, const segment& idle) noexcept CUPOOL_LOCKED {
  if (owner.role == heap_role::lane || idle.export_count != 0) return false;
  return owner.role != heap_role::stream || owner.stream_takes_returns();
}

inline void* take_from_own_heap(const attempt& current) CUPOOL_LOCKED {
  const request& wanted = current.wanted;
  stream_heap& from = current.own_heap();
  const heap_lock lock{from};
  heap& blocks = from.blocks();
  if (const block* found = blocks.take(wanted.size(), wanted.alignment)) return found->pointer();
  if (current.kind() == segment_kind::run) return nullptr;  // The commons may have a better one.
  block* const gap = blocks.best_fit(current.kind(), wanted.size(), wanted.alignment);
  if (gap == nullptr || (gap->parent->idle() && can_return(from, *gap->parent))) return nullptr;
  return blocks.take_from(*gap, wanted.size(), wanted.alignment).pointer();
}

class heap_search {
 public:
  explicit heap_search(attempt& current) noexcept
      : attempt_{current}, cache_{current.cache}, wanted_{current.wanted} {}

  /// Takes over a finished segment of one of `donors`, in place of a new one of `size`.
  void* adopt(const ledger::selection& donors, std::size_t size) CUPOOL_LOCKED {
    for (account* entry : donors) {
      auto& donor = static_cast<stream_heap&>(*entry);
      // The mutex may have been released since they were chosen, and a heap reused as a lane.
      if (&donor == &own() || donor.role == heap_role::lane || donor.owned_bytes(attempt_.kind()) == 0)
        continue;
      bool wants_poll = false;
      if (void* found = adopt_finished(donor, size, wants_poll)) return found;
      if (!wants_poll) continue;
      poll_fences(donor);
      if (void* found = adopt_finished(donor, size, wants_poll)) return found;
    }
    return nullptr;
  }

  /// Gives up speed for room: any free block outside the runs will do.
  void* scavenge() CUPOOL_LOCKED {
    if (void* found = scavenge(own())) return found;
    for (stream_heap& donor : cache_.heaps.all()) {
      if (&donor == &own() || donor.role == heap_role::lane) continue;
      if (void* found = scavenge(donor)) return found;
    }
    return nullptr;
  }

 private:
  /// Walks every block of `donor` that this request may have.
  void* scavenge(stream_heap& donor) CUPOOL_LOCKED {
    const bool is_own = &donor == &own();
    const heap_lock lock{donor};
    for (segment& item : donor.segments()) {
      if (item.kind == segment_kind::whole || item.is_run() || (item.is_mapped_alone() && !is_own)) continue;
      // The source can put an idle segment to better use, and a graph would keep all of it.
      if (item.idle() && item.export_count == 0 && donor.role != heap_role::lane &&
          item.size > wanted_.padded())
        continue;
      // A graph takes only idle segments, so that each of its blocks comes from its capture.
      if (!is_own && attempt_.in_capture() && !item.idle()) continue;
      block* const gap = item.find_block([&](const block& b) { return fits(b); });
      if (gap == nullptr) continue;
      if (is_own && donor.is_loose && item.kind != attempt_.kind() && !donor.has_finished_with(item))
        continue;
      if (is_own) return donor.blocks().take_from(*gap, wanted_.size(), wanted_.alignment).pointer();
      if (donor.has_finished_with(item)) return move_and_take(donor, *gap);
    }
    return nullptr;
  }

  [[nodiscard]] stream_heap& own() const noexcept { return attempt_.own_heap(); }
  [[nodiscard]] bool fits(const block& item) const noexcept {
    return item.has_room(wanted_.size(), wanted_.alignment);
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

  /// Whether the request may have `gap`, of another heap, with all of its segment.
  bool may_adopt(const stream_heap& donor, const block& gap, std::size_t size) const CUPOOL_LOCKED {
    const segment& parent = *gap.parent;
    if (parent.transient || parent.kind != attempt_.kind()) return false;
    if (parent.idle()) {
      if (parent.kind == segment_kind::large && !attempt_.in_capture())
        return parent.size == size || parent.export_count != 0;
      return parent.size <= largest_adoption_factor * size && can_spare(donor, parent);
    }
    if (attempt_.in_capture()) return false;
    // The donor's frees of the other blocks will all be misses, so its stream should be gone.
    const bool abandoned =
        donor.role != heap_role::synchronous && donor.allowance == 0 && !donor.missed_after_donating;
    return abandoned || has_surplus(cache_);
  }

  /// Sets `wants_poll` if a segment might do, but for a fence that was pending at the last poll.
  void* adopt_finished(stream_heap& donor, std::size_t size, bool& wants_poll) CUPOOL_LOCKED {
    const heap_lock lock{donor};
    heap& blocks = donor.blocks();
    const auto usable = [&](const block* gap) CUPOOL_LOCKED CUPOOL_REQUIRES(donor.lock) {
      if (gap == nullptr || !may_adopt(donor, *gap, size)) return false;
      if (blocks.stamp_of(*gap) > donor.stamp_fences().fenced())
        return false;  // Spares the walk of its segment.
      const std::uint64_t stamp = donor.newest_stamp_in(*gap->parent);
      wants_poll = wants_poll || stamp <= donor.stamp_fences().fenced();
      return stamp <= donor.finished_epoch();
    };
    block* const best = blocks.best_fit(attempt_.kind(), wanted_.size(), wanted_.alignment);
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
      block* const gap = next.free_bytes >= wanted_.size()
                             ? next.find_block([&](const block& b) { return fits(b); })
                             : nullptr;
      if (usable(gap)) return move_and_take(donor, *gap);
    }
    return nullptr;
  }

  attempt& attempt_;
  cache_core& cache_;
  const request& wanted_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
