// Supply from runs. In order of cost: the commons, other heaps' finished memory, new memory within the slack,
// unfinished memory that the stream follows, and whatever else the source can do. No step waits for the GPU.
//
// Idle small segments are dissolved before any unfinished memory is taken. A *sweep* moves a heap's finished
// free memory to the commons.
#pragma once

#include <algorithm>

#include "chunk_supplier.hpp"
#include "inherit.hpp"
#include "run_request.hpp"
#include "slack.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class run_supplier : public supplier, protected placement {
 public:
  void* supply(attempt& current, const ledger::selection& donors) override CUPOOL_LOCKED {
    const std::size_t size = next_segment_size(current);
    if (void* found =
            current.kind() == segment_kind::small ? heap_search{current}.adopt(donors, size) : nullptr)
      return found;
    run_request wanted{current, *this, round_up(size, block_spacing), pressure::none};
    return serve(wanted);
  }

  block_growth grow_block(attempt& current, block*& item, void*& pointer,
                          pressure how) override CUPOOL_LOCKED {
    const std::size_t size = item->live_size() + current.wanted.size(),
                      added = round_up(size, block_spacing) - item->size;
    run_request in_place{current, *this, added, how, item};
    if (in_place.take(fit::at_a_pinch) != nullptr) return block_growth::done;
    if (sweep_above(in_place) && in_place.take(fit::at_a_pinch) != nullptr) return block_growth::done;
    // A copy into memory that is free anyway costs no more of it, and is far quicker than moving pages.
    for (stream_heap* donor : {&current.own_heap(), &cache_.heaps.commons()}) {
      const heap_lock lock{*donor};
      if (has_free_run_block(*donor, size)) return block_growth::better_copied;
    }
    return map_above(in_place, item, pointer);
  }

  void forget_peak() noexcept override CUPOOL_LOCKED { slack_.forget_peak(); }

 protected:
  explicit run_supplier(cache_core& cache) noexcept : cache_{cache} {}

  /// Within the headroom, nothing moves.
  enum class growth { within_headroom, whatever_it_takes };

  /// Adds memory to the commons, or moves it, so that the request has room. False if it cannot.
  virtual bool grow(run_request& wanted, growth how) CUPOOL_LOCKED = 0;

  /// Whether `grow` would have to go beyond the headroom.
  virtual bool is_short(run_request& wanted) CUPOOL_LOCKED = 0;

  /// For `heap::set_thrift`, at each miss. A hit does not ask `judge`.
  virtual std::uint8_t choose_thrift() noexcept CUPOOL_LOCKED {
    return slack_.count_miss() ? usual_thrift : 0;
  }

  /// The rest of `grow_block`, for a block that has too little free memory above it.
  virtual block_growth map_above(run_request& /*wanted*/, block*& /*item*/,
                                 void*& /*pointer*/) CUPOOL_LOCKED {
    return block_growth::better_copied;
  }

  /// Null if runs cannot serve the request now.
  void* serve(run_request& wanted) CUPOOL_LOCKED {
    if (wanted.size > cache_.can.most_bytes) return nullptr;
    const std::size_t live = live_bytes(wanted);
    void* const found = search(wanted);
    if (found == nullptr) return nullptr;
    slack_.note_live(live);
    fence_ahead(wanted);
    return found;
  }

  /// A graph uses all that its lanes have.
  [[nodiscard]] std::size_t live_bytes(const run_request& wanted) const noexcept CUPOOL_LOCKED {
    return cache_.gauge.total() + cache_.heaps.books().lane_bytes + wanted.current.wanted.size();
  }

  /// What the slack leaves for new memory. Small segments may add a little, rather than lie among large
  /// blocks.
  std::size_t headroom(const run_request& wanted) noexcept CUPOOL_LOCKED {
    if (wanted.exhausted || slack_.is_card_full()) return 0;
    const std::size_t live = live_bytes(wanted);
    const std::size_t apart = wanted.kind() == segment_kind::small ? slack_.tight_slack(live) : 0;
    return saturating_minus(slack_.roomy_bytes(live) + apart,
                            cache_.store.bytes() + cache_.store.transit_bytes());
  }

  cache_core& cache_;
  slack_policy slack_ CUPOOL_POOL_GUARDED;

 private:
  void* search(run_request& wanted) CUPOOL_LOCKED {
    join_bequests(cache_);
    keep_to_thrift(wanted.current.own_heap());
    if (void* found = wanted.take(fit::good)) return found;
    // Streams that keep taking each other's memory never get to hit.
    const bool grows_first = wanted.size <= largest_page && slack_.is_in_debt();
    if (void* found = grows_first ? take_new(wanted, growth::within_headroom) : nullptr) return found;
    if (void* found = sweep_and_take(wanted, fit::good)) return found;
    if (void* found = take_new(wanted, growth::within_headroom)) return found;
    if (void* found = take_any(wanted)) return found;
    if (void* found = dissolve_idle_segments(cache_) ? sweep_and_take(wanted, fit::at_a_pinch) : nullptr)
      return found;
    if (void* found = inherit(wanted)) return found;
    if (void* found = take_loose(wanted)) return found;
    return take_new(wanted, growth::whatever_it_takes);
  }

  /// Each heap's own best fit cuts up the large gaps that all of them need. So a thrifty pool treats its
  /// heaps as one.
  void keep_to_thrift(stream_heap& own) CUPOOL_LOCKED {
    const std::uint8_t thrift = choose_thrift();
    if (thrift != 0) sweep(cache_, own);
    const heap_lock lock{own};
    own.blocks().set_thrift(thrift);
  }

  static void* take_any(run_request& wanted, fit least = fit::at_a_pinch) CUPOOL_LOCKED {
    void* const found = wanted.take(least);
    return found != nullptr ? found : wanted.take_across(least);
  }

  void* take_new(run_request& wanted, growth how) CUPOOL_LOCKED {
    // Another thread can retire the request's heap meanwhile, and with it the free memory that the plan
    // counted on.
    for (int tries = 0; tries < 2 && grow(wanted, how); ++tries) {
      if (void* found = take_any(wanted, fit::good)) return found;
      if (void* found = take_any(wanted)) return found;
    }
    return nullptr;
  }

  /// The heaps take turns, a few at a time, so that a miss costs the same with any number of streams.
  void* sweep_and_take(run_request& wanted, fit least) CUPOOL_LOCKED {
    auto& turns = cache_.heaps.fresh_books().with_free_runs;
    const bool spares_own = !wanted.takes_only_finished() && !wanted.exhausted;
    std::size_t swept = 0;
    for (std::size_t left = std::min(turns.size(), wanted.exhausted ? SIZE_MAX : polls_per_miss);
         left > 0 && !turns.empty(); --left) {
      auto& donor = static_cast<stream_heap&>(turns.front());
      turns.push_back(donor);
      if ((spares_own && &donor == &wanted.current.own_heap()) || !sweep(cache_, donor)) continue;
      slack_.spend(sweep_cost);
      if (&donor != &wanted.current.own_heap()) slack_.note_sharing();
      if (void* found = ++swept % ledger::selection::most == 0 ? wanted.take(least) : nullptr) return found;
    }
    return take_any(wanted, least);
  }

  /// Sweeps the heap whose run is in the way of a growing block.
  bool sweep_above(run_request& wanted) CUPOOL_LOCKED {
    stream_heap& own = wanted.current.own_heap();
    const segment* above = nullptr;
    {
      const heap_lock lock{own};
      above = cache_.store.containing(wanted.reach_above_grown());
    }
    return above != nullptr && &owner_of(*above) != &own && sweep(cache_, owner_of(*above));
  }

  void* inherit(run_request& wanted) CUPOOL_LOCKED {
    if (wanted.current.eager_heap() == nullptr || wanted.takes_only_finished()) return nullptr;
    inheritance_search inheritance{wanted.current};
    do {
      while (inheritance.take(wanted.size)) {
        if (void* found = wanted.grown == nullptr ? take_from_own_heap(wanted.current) : nullptr)
          return found;
        dissolve_idle_segments(cache_);
        if (void* found = take_any(wanted)) return found;
        if (!is_short(wanted)) return nullptr;
      }
    } while (inheritance.ask() && !wanted.takes_only_finished());
    return nullptr;
  }

  /// A context fence takes as long as the GPU is behind. If it came only once the commons is empty, streams
  /// that take turns would make the pool grow in every round.
  void fence_ahead(run_request& wanted) noexcept CUPOOL_LOCKED try {
    if (!cache_.heaps.has_loose_frees() || wanted.exhausted || wanted.takes_only_finished()) return;
    const std::size_t unfenced = unfenced_loose_bytes(cache_, &wanted.current.own_heap());
    if (unfenced >= std::max(least_for_context_fence, free_bytes_in_commons(cache_)))
      fence_contexts_in(wanted.current);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the request has its block already.
  }

  void* take_loose(run_request& wanted) CUPOOL_LOCKED {
    const stream_heap* const within_reach =
        wanted.takes_only_finished() ? nullptr : &wanted.current.own_heap();
    if (wanted.exhausted || !is_worth_a_context_fence(cache_, within_reach) || !is_short(wanted) ||
        !fence_contexts_in(wanted.current))
      return nullptr;
    // Even on an idle GPU the fence takes a moment, though less than growing does.
    wanted.current.unlocked([] { pause_for_gpu(); });
    dissolve_idle_segments(cache_);
    return sweep_and_take(wanted, fit::at_a_pinch);
  }
};

}  // namespace detail
CUPOOL_END_NAMESPACE
