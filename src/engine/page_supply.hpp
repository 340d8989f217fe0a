// A miss in a pool on pages. In order of cost: the heap's own runs, finished memory of other heaps at its
// address, new pages within the slack, moved pages, a wait for the GPU, and new pages beyond the slack.
// A pool on plain allocations takes the same steps, but can move nothing.
#pragma once

#include "page_mapping.hpp"
#include "page_plan.hpp"
#include "page_wait.hpp"
#include "plain_growth.hpp"
#include "search.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class page_supply {
 public:
  /// Under pressure, it never waits, and creates no more than it must.
  enum class pressure { none, exhaustion };

  /// A large block lies in a run. Any other, and a capture's, gets a segment of `segment_size` cut from one.
  page_supply(attempt& current, std::size_t segment_size, pressure how) noexcept CUPOOL_LOCKED
      : attempt_{current},
        cache_{current.cache},
        wanted_{current.wanted},
        in_run_{wanted_.kind() == segment_kind::large && !current.in_capture()},
        // The last allocation that fits a limit may end between two places for a block.
        size_{round_up(in_run_ ? wanted_.padded() : segment_size,
                       how == pressure::exhaustion && cache_.plain != nullptr ? granule : block_spacing)},
        exhausted_{how == pressure::exhaustion},
        waits_{current} {}

  /// Serves the request by adding its bytes to a live block in a run of its heap, at that block's address.
  page_supply(attempt& current, block& grown, pressure how) noexcept CUPOOL_LOCKED
      : attempt_{current},
        cache_{current.cache},
        wanted_{current.wanted},
        in_run_{true},
        size_{round_up(grown.live_size() + wanted_.size(), block_spacing) - grown.size},
        exhausted_{how == pressure::exhaustion},
        waits_{current},
        grown_{&grown} {}

  /// Null if pages cannot serve the request now.
  void* serve() CUPOOL_LOCKED {
    if (!cache_.runs->could_ever_hold(size_) || must_shrink()) return nullptr;
    take_back_scraps(cache_);
    if (takes_only_finished()) tidy_orphans(cache_);
    if (void* found = in_run_ || attempt_.in_capture() || exhausted_ ? nullptr : serve_apart()) return found;
    for (int mappings = 0;;) {
      if (void* found = grown_ != nullptr ? extend() : take()) return found;
      if (mappings == most_mappings_in_a_miss || (grown_ != nullptr && !can_map_above())) return nullptr;
      if (grown_ == nullptr && borrow()) continue;
      if (!std::exchange(has_unmapped_, true) && unmap_old_addresses()) continue;
      count_live();
      const std::size_t shortfall = find_shortfall();
      if (shortfall != 0 && !std::exchange(has_gathered_, true) && gather(shortfall)) continue;
      if (shortfall != 0 && fence_for_shortfall()) continue;
      const page_wait::outcome waited =
          is_worth_a_wait(shortfall) ? waits_.wait(home()) : page_wait::outcome::pointless;
      if (waited == page_wait::outcome::stalled && attempt_.turns_to_driver_pool()) return nullptr;
      if (waited == page_wait::outcome::progress) {
        has_gathered_ = false;
      } else if (map()) {
        // Another thread can take what was just mapped. Without a new search, the pool would then grow again.
        has_gathered_ = false;
        ++mappings;
      } else {
        return nullptr;
      }
    }
  }

 private:
  /// A graph can be launched on any stream, so a capture takes finished memory. Its lane has no runs, and so
  /// no page that it names ever moves. PyTorch never gives a small block the memory of a large one, and
  /// programs count on that, so a loose heap's small blocks take finished memory too.
  [[nodiscard]] bool takes_only_finished() const noexcept CUPOOL_LOCKED {
    return attempt_.in_capture() || (!in_run_ && attempt_.own_heap().is_loose);
  }

  /// The heap whose runs serve the request.
  [[nodiscard]] stream_heap& home() const noexcept CUPOOL_LOCKED {
    return takes_only_finished() || apart_ ? cache_.heaps.orphans() : attempt_.own_heap();
  }

  /// Says whether it released the mutex.
  bool unmap_old_addresses() CUPOOL_LOCKED {
    const bool fenced = has_too_many_loose_aliases(cache_) && fence_contexts_in(attempt_);
    if (!unmap_aliases(attempt_.lock)) return fenced;
    attempt_.find_heap_again();
    return true;
  }

  /// Says whether the loose heaps are worth another look.
  bool fence_for_shortfall() CUPOOL_LOCKED {
    if (exhausted_ || std::exchange(has_fenced_, true) || !is_worth_a_context_fence(cache_, &home()) ||
        !fence_contexts_in(attempt_))
      return false;
    has_gathered_ = false;
    return true;
  }

  /// A small segment lasts long, and keeps the large blocks on its two sides from merging. So while that
  /// costs little, it takes the place of an earlier one, or pages that the orphans' heap maps at its own
  /// addresses.
  void* serve_apart() CUPOOL_LOCKED {
    if (void* found = take(largest_page)) return found;
    apart_ = true;
    void* found = take();
    if (found == nullptr && headroom() >= size_ && map()) found = take();
    apart_ = false;
    return found;
  }

  [[nodiscard]] extent start_of(extent roomy) const noexcept {
    return {roomy.base, std::min(round_up(size_, block_spacing), roomy.size)};
  }

  /// From the smallest free block that has room, if its run is no larger than `largest_run`.
  void* take(std::size_t largest_run = SIZE_MAX) CUPOOL_LOCKED {
    stream_heap& from = home();
    const heap_lock lock{from};
    block* roomy = nullptr;
    from.blocks().search_runs(size_, [&](block& item) {
      if (item.parent->size <= largest_run) roomy = &item;
      return roomy != nullptr || item.size > largest_run;
    });
    if (roomy == nullptr) return nullptr;
    if (!in_run_) {
      roomy = &from.blocks().solidify(isolate(cache_, from, *roomy, start_of(roomy->span())), wanted_.kind());
      cache_.store.note_purpose(*roomy->parent, wanted_.kind());
    }
    if (&from == &attempt_.own_heap())
      return from.blocks().take_from(*roomy, wanted_.size(), wanted_.alignment).pointer();
    stream_heap& own = attempt_.own_heap();
    const heap_lock also{own};
    own.blocks().adopt(*roomy->parent);
    return own.blocks().take_from(*roomy, wanted_.size(), wanted_.alignment).pointer();
  }

  void* extend() CUPOOL_LOCKED {
    stream_heap& own = home();
    const heap_lock lock{own};
    const bool done =
        &owner_of(*grown_) == &own && own.blocks().extend(*grown_, grown_->live_size() + wanted_.size());
    return done ? grown_->pointer() : nullptr;
  }

  bool can_map_above() CUPOOL_LOCKED {
    stream_heap& own = home();
    const heap_lock lock{own};
    return &owner_of(*grown_) == &own && has_hole_above(cache_, *grown_, size_);
  }

  /// Takes from the smallest finished stretch of another heap that has room for the request.
  bool borrow() CUPOOL_LOCKED {
    stream_heap* best = nullptr;
    std::size_t smallest = SIZE_MAX;
    for (stream_heap& donor : cache_.heaps.all()) {
      if (&donor == &home() || !poll_if_roomy(donor, size_)) continue;
      const heap_lock lock{donor};
      const std::vector<free_stretch> found = finished_stretches(donor, size_);
      if (found.empty() || found.front().span.size >= smallest) continue;
      best = &donor;
      smallest = found.front().span.size;
    }
    if (best == nullptr) return false;
    stream_heap& donor = *best;
    const heap_lock lock{donor};
    const std::vector<free_stretch> found = finished_stretches(donor, size_);
    if (found.empty()) return false;  // A hit has taken it meanwhile.
    free_stretch taken = found.front();
    // A large block takes all of it: more tend to follow, and each cut leaves a scrap that none of them fits.
    if (!in_run_) taken.span = start_of(taken.span);
    hand_over(cache_, donor, {taken}, home());
    return true;
  }

  /// Whether the pages still exceed a lowered threshold, so that a new block would only keep them longer.
  bool must_shrink() CUPOOL_LOCKED {
    if (!cache_.shrinks_pages || exhausted_) return false;
    shrink_to_threshold(attempt_.lock);
    attempt_.find_heap_again();
    return cache_.shrinks_pages;
  }

  /// A graph uses all that its lanes have.
  void count_live() CUPOOL_LOCKED {
    live_ = wanted_.size();
    allocations_ = 0;
    for (stream_heap& item : cache_.heaps.all()) {
      const hit_lock lock{item};
      live_ += item.blocks().live_bytes() + (item.role == heap_role::lane ? item.blocks().free_bytes() : 0);
      allocations_ += item.blocks().allocations();
    }
  }

  /// What may be created although there are pages to move.
  [[nodiscard]] std::size_t headroom() const noexcept CUPOOL_LOCKED {
    const std::size_t roomy = cache_.policy.roomy_bytes(live_);
    const std::size_t extra = apart_ ? roomy / slack_scale * slack_for_small_segments : 0;
    const std::size_t slack = exhausted_ ? 0 : saturating_minus(roomy + extra, cache_.store.bytes());
    return std::min(slack / zone * zone, room_for_pages(cache_));
  }

  page_plan make_plan(stream_heap& own) CUPOOL_LOCKED CUPOOL_REQUIRES(own.lock) {
    return plan_pages(cache_, own, size_, headroom(), grown_ != nullptr ? grown_->parent : nullptr);
  }

  /// What the pool would grow by beyond its slack.
  std::size_t find_shortfall() CUPOOL_LOCKED {
    if (cache_.plain != nullptr) return size_;
    stream_heap& own = home();
    const heap_lock lock{own};
    return saturating_minus(make_plan(own).new_bytes, headroom());
  }

  /// Turns idle segments into runs, and takes other heaps' finished memory, for its pages to be moved or to
  /// join its own.
  bool gather(std::size_t shortfall) CUPOOL_LOCKED {
    bool any = false;
    for (stream_heap& donor : cache_.heaps.all()) {
      if (shortfall == 0) break;
      if (donor.role == heap_role::lane || donor.segments().empty()) continue;
      if (donor.is_loose) poll_fences(donor);
      {
        const heap_lock lock{donor};
        for (segment& idle : donor.blocks().idle_segments()) {
          if (!idle.from_runs() || (donor.is_loose && !donor.has_finished_with(idle))) continue;
          dissolve(cache_, donor, idle);
          any = true;
        }
      }
      const auto is_enough = [&](extent span) {
        shortfall = saturating_minus(
            shortfall, cache_.pages != nullptr ? cache_.pages->whole_pages_in(span, shortfall).size : 0);
        return shortfall == 0;
      };
      any = hand_over_finished(cache_, donor, home(), is_enough) || any;
    }
    return any;
  }

  [[nodiscard]] bool is_worth_a_wait(std::size_t shortfall) const noexcept CUPOOL_LOCKED {
    const std::size_t tolerated = cache_.policy.peak_with(live_) + budget(cache_) / overdraft_divisor;
    return !exhausted_ && shortfall != 0 && cache_.store.bytes() + shortfall + headroom() > tolerated;
  }

  /// For whatever has released the mutex.
  auto home_again() noexcept {
    return [this]() CUPOOL_LOCKED -> stream_heap& {
      attempt_.find_heap_again();
      return home();
    };
  }

  /// False if there is no room.
  bool map() CUPOOL_LOCKED {
    if (cache_.plain == nullptr) return map_pages();
    const std::size_t wanted =
        exhausted_ || apart_ ? round_up(size_, zone) : next_allocation_size(cache_, size_, live_);
    const bool added = add_allocation(attempt_.lock, size_, wanted, home_again());
    attempt_.find_heap_again();
    if (added) cache_.policy.observe(live_, allocations_, read_clock());
    return added;
  }

  bool map_pages() CUPOOL_LOCKED {
    const std::size_t page_size = page_size_for(cache_, cache_.policy.peak_with(live_));
    std::optional<page_mapping> mapping;
    std::uintptr_t base = 0;
    std::size_t moves = 0;
    {
      stream_heap& own = home();
      const heap_lock lock{own};
      const page_plan made = make_plan(own);
      if (made.new_bytes > room_for_pages(cache_)) return false;
      if (made.moved.empty() && made.new_bytes == 0) return true;  // A hit has freed enough meanwhile.
      // Cost goes by pages, so a large heap takes only full ones.
      const std::size_t step =
          std::min(page_size, page_size_for(cache_, own.owned_bytes(segment_kind::large)));
      const std::size_t full = exhausted_ ? made.new_bytes : round_up(made.new_bytes, step);
      mapping.emplace(attempt_.lock, std::min(full, room_for_pages(cache_)), page_size);
      for (const free_stretch& pages : made.moved) {
        mapping->move(own, pages);
        moves += cache_.pages->count_pages_in(pages.span);
      }
      // The old addresses are unmapped behind this fence, or a context fence.
      if (!made.moved.empty() && &own == attempt_.eager_heap() && !own.is_loose) attempt_.lock.fence(own);
      base = made.base;
    }
    const bool mapped = mapping->run(base, home_again());
    mapping.reset();
    attempt_.find_heap_again();
    if (!mapped) return false;
    cache_.policy.observe(live_, allocations_, read_clock());
    // A limit says that memory matters more than the time of any moves.
    if (cache_.store.capacity == SIZE_MAX) cache_.policy.note_moves(moves);
    return true;
  }

  attempt& attempt_;
  cache_state& cache_;
  const request& wanted_;
  const bool in_run_;
  const std::size_t size_;
  const bool exhausted_;
  page_wait waits_;
  block* const grown_ = nullptr;
  std::size_t live_ = 0;  ///< Of the pool, with the request. Zero until it is counted.
  std::uint64_t allocations_ = 0;
  bool apart_ = false;
  bool has_unmapped_ = false;
  bool has_gathered_ = false;
  bool has_fenced_ = false;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
