// Taking memory that other streams have not finished with, because the request's stream follows their work.
//
// What changes heaps in this way is stamped with the new heap's present epoch. That epoch's fence lies behind
// the old work too, so all other rules hold as they are.
#pragma once

#include <algorithm>
#include <vector>

#include "../core/runs.hpp"
#include "attempt.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class inheritance_search {
 public:
  /// The request's heap is an eager stream's.
  explicit inheritance_search(attempt& current) noexcept : attempt_{current}, cache_{current.cache} {}

  /// Takes what the stream is known to follow, as far as a block of `size` needs it. Says whether it got any.
  bool take(std::size_t size) CUPOOL_LOCKED {
    const bool any = take_held(size);
    if (!any && !take_stretches(size)) return false;
    cache_.tokens.note_demand();
    attempt_.lock.fence(own());  // Its stream may not call again.
    return true;
  }

  /// Releases the mutex if a question could help. Says whether there is news.
  bool ask() CUPOOL_LOCKED {
    bool is_pending = false, may_learn = false;
    const auto consider = [&](const stream_heap& other) CUPOOL_LOCKED {
      is_pending = true;
      may_learn = may_learn || other.last_token > followed(other);
    };
    for (const stream_heap* donor : donors()) consider(*donor);
    for (const stream_heap& holder : cache_.heaps.waiting()) {
      if (holder.holds.empty()) continue;
      consider(holder);
      consider(owner_of(*holder.holds.front().item));
    }
    if (is_pending) cache_.tokens.note_demand();
    if (!may_learn) return false;

    bool has_news = false;
    attempt_.unlocked([&] { has_news = cache_.tokens.ask(*attempt_.wanted.stream); });
    // The question has taken the stream's own tokens, and one that others wanted too.
    token_desk::request(own());
    attempt_.lock.fence(own());
    return has_news;
  }

 private:
  [[nodiscard]] stream_heap& own() const noexcept { return attempt_.own_heap(); }
  [[nodiscard]] std::uint64_t followed(const stream_heap& other) const noexcept CUPOOL_LOCKED {
    return cache_.tokens.followed(own(), other);
  }

  /// No stream's order covers a loose heap's memory, or a graph's.
  [[nodiscard]] bool can_bequeath(const stream_heap& other) const noexcept CUPOOL_LOCKED {
    return &other != &own() && !other.is_loose && other.role != heap_role::lane;
  }

  [[nodiscard]] std::vector<stream_heap*> donors() const CUPOOL_LOCKED {
    std::vector<stream_heap*> found;
    for (account& entry : cache_.heaps.books().with_free_runs) {
      if (auto& other = static_cast<stream_heap&>(entry); can_bequeath(other)) found.push_back(&other);
    }
    return found;
  }

  /// Freed blocks that wait for a stream which this one follows.
  bool take_held(std::size_t size) CUPOOL_LOCKED {
    std::size_t bytes = 0, foreign = 0;
    for (stream_heap& holder : cache_.heaps.waiting()) {
      if (holder.holds.empty()) continue;
      const std::uint64_t epoch = followed(holder);
      for (auto hold = holder.holds.begin(); hold != holder.holds.end() && hold->epoch <= epoch;) {
        block& item = *hold->item;
        const bool is_own = &owner_of(item) == &own();
        if (item.state != block::status::withheld || !item.parent->from_runs() ||
            !(is_own || (foreign < size && bring(item)))) {
          ++hold;
          continue;
        }
        bytes += item.size;
        foreign += is_own ? 0 : item.parent->size;
        holder.books.held_bytes -= hold->bytes;
        hold = holder.holds.erase(hold);
        const heap_lock lock{own()};
        own().blocks().stamp(item);
        drop_hold(own(), item);
      }
    }
    return bytes != 0;
  }

  /// Moves a withheld block to the request's heap, if the stream follows its stamp. A segment goes whole.
  bool bring(block& item) CUPOOL_LOCKED {
    stream_heap& from = owner_of(item);
    if (!can_bequeath(from)) return false;
    const std::uint64_t epoch = followed(from);
    const heap_lock lock{from};
    const segment& parent = *item.parent;
    // In a run, either stamp covers the block: merges renew its own, and its neighbours' frees those of its
    // ends.
    const std::uint64_t stamp =
        parent.is_run() ? std::min(from.blocks().stamp_of(item), parent.newest_zone_stamp(item.span()))
                        : from.newest_stamp_in(parent);
    if (stamp > epoch || (!parent.is_run() && parent.has_live_blocks())) return false;
    segment& moved = parent.is_run() ? isolate(cache_, from, item, item.span()) : *item.parent;
    const heap_lock also{own()};
    own().blocks().adopt(moved, own().epoch());
    join_neighbours(cache_, own(), moved);
    token_desk::request(own());
    return true;
  }

  /// The start of the smallest stretch that has room, so that other followers find the rest. Or else all.
  bool take_stretches(std::size_t size) CUPOOL_LOCKED {
    const std::vector<stream_heap*> all = donors();
    for (stream_heap* donor : all) {
      if (take_from(*donor, size)) return true;
    }
    bool any = false;
    for (stream_heap* donor : all) any = take_from(*donor, 0) || any;
    return any;
  }

  bool take_from(stream_heap& donor, std::size_t size) CUPOOL_LOCKED {
    const std::uint64_t epoch = followed(donor);
    const heap_lock lock{donor};
    std::vector<free_stretch> found = stretches_of(donor, epoch, std::max<std::size_t>(size, 1));
    if (found.empty()) return false;
    if (size != 0)
      found = {{found.front().within,
                {found.front().span.base, std::min(round_up(size, block_spacing), found.front().span.size)}}};
    const heap_lock also{own()};
    hand_over(cache_, donor, std::move(found), own(), own().epoch());
    token_desk::request(own());
    return true;
  }

  attempt& attempt_;
  cache_core& cache_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
