// Supply from pages, which can move to wherever a block needs them. Only what exceeds the pool's threshold
// comes from its source.
#pragma once

#include <algorithm>
#include <optional>

#include "../supply/run_supplier.hpp"
#include "carry.hpp"
#include "plan.hpp"
#include "threshold.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class page_supplier final : public run_supplier {
 public:
  explicit page_supplier(cache_core& cache) noexcept : run_supplier{cache} {}

  bool reserve(pool_lock& lock, std::size_t bytes) override CUPOOL_LOCKED {
    if (bytes > cache_.can.most_bytes) return false;
    bytes = std::min(round_up(bytes, zone), room_for_pages(cache_, cache_.store.capacity));
    return bytes == 0 ||
           page_mapping{lock, aliases_, bytes, limited(page_size_within(bytes / steps_in_growth))}.run(
               0, [](extent) {});
  }

  void* supply(attempt& current, const ledger::selection& donors) override CUPOOL_LOCKED {
    if (cache_.store.runs_must_shrink) {
      fit_threshold(current.lock);
      current.find_heap_again();
    }
    // While pages must go, a new block on one would only keep it longer.
    if (!cache_.store.runs_must_shrink || !is_beyond_threshold(current)) {
      if (void* found = run_supplier::supply(current, donors)) return found;
    }
    return is_beyond_threshold(current) ? acquire_segment(current, next_segment_size(current), reuse::likely)
                                        : nullptr;
  }

  void* supply_at_exhaustion(attempt& current) override CUPOOL_LOCKED {
    run_request wanted{current, *this, current.wanted.padded(), pressure::exhaustion};
    if (void* found = heap_search{current}.scavenge()) return found;
    give_back_everything(current);
    current.flush();
    sweep_all(cache_);
    if (void* found = serve(wanted)) return found;
    if (cache_.store.threshold == SIZE_MAX && !cache_.store.has_transient()) return nullptr;
    // Pages and the source's own memory stand in each other's way.
    release(current.lock, SIZE_MAX, waiting::forbidden);
    current.await_releases();
    if (void* found = serve(wanted)) return found;
    return is_beyond_threshold(current) ? acquire_segment(current, 0, reuse::likely) : nullptr;
  }

  void release(pool_lock& lock, std::size_t bytes, waiting /*for_device*/) override CUPOOL_LOCKED {
    if (bytes != 0) {
      sweep_all(cache_);
      give_back_stretches(lock, free_pages(bytes));
    }
    aliases_.unmap_finished(lock);
    lock.flush();
  }

  void forget_peak() noexcept override CUPOOL_LOCKED {
    run_supplier::forget_peak();
    districts_.note_trim();
    is_loading_ = is_loading_ || cache_.store.bytes() <= largest_page;
  }

  [[nodiscard]] bool keeps_memory() override CUPOOL_LOCKED {
    return !aliases_.empty() || !free_pages(1).empty();
  }

  void fit_threshold(pool_lock& lock) override CUPOOL_LOCKED {
    segment_store& store = cache_.store;
    if (store.over_threshold()) release(lock, store.bytes_over_threshold(), waiting::forbidden);
    const bool over = store.over_threshold();
    if (std::exchange(store.runs_must_shrink, over) == over) return;
    for (auto& [base, item] : store.all()) {
      const heap_lock locked{owner_of(item)};
      if (item.from_runs()) item.one_off = over;
    }
  }

  void shrink_after_free(pool_lock& lock, extent freed, waiting for_work) noexcept override CUPOOL_LOCKED
      try {
    lock.flush();
    for (int pauses = pauses_for_pages; frees_a_page(cache_, freed);) {
      fit_threshold(lock);
      if (!cache_.store.runs_must_shrink || for_work == waiting::forbidden || !frees_a_page(cache_, freed) ||
          !threshold_wait_.wait(lock, pauses))
        return;
    }
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): a later call releases them.
  }

 private:
  [[nodiscard]] fit judge(const run_request& wanted,
                          const block& roomy) const noexcept override CUPOOL_LOCKED {
    return districts_.judge(districts::of(wanted), roomy);
  }

  bool is_short(run_request& wanted) override CUPOOL_LOCKED {
    stream_heap& own = wanted.current.own_heap();
    const std::size_t most = std::min(headroom(wanted), room_for(wanted));
    const heap_lock lock{own};
    return plan_pages(wanted, own, districts_, most).new_bytes > most;
  }

  bool grow(run_request& wanted, growth how) override CUPOOL_LOCKED {
    attempt& current = wanted.current;
    if (how == growth::whatever_it_takes) unmap_old_addresses(current);
    const std::size_t room = room_for(wanted), most = std::min(headroom(wanted), room);
    if (how == growth::within_headroom && most < zone) return false;

    std::optional<page_mapping> mapping;
    page_plan made;
    std::size_t new_bytes = 0;
    {
      stream_heap& own = current.own_heap();
      const heap_lock lock{own};
      if (wanted.grown != nullptr && &owner_of(*wanted.grown) != &own) return false;
      made = plan_pages(wanted, own, districts_, how == growth::within_headroom ? SIZE_MAX : most);
      if (made.rest == 0) return true;
      if (made.new_bytes > (how == growth::within_headroom ? most : room) || !fits_heaps(wanted, made) ||
          (wanted.grown != nullptr && made.base == 0))
        return false;
      const std::size_t page_size = page_size_for(wanted, made.new_bytes);
      // A block of several pages ends its last one, so that its memory can move and go without a rest.
      const bool is_exact =
          wanted.exhausted || made.closes ||
          (wanted.grown == nullptr && made.new_bytes > 2 * std::min(page_size, largest_page));
      new_bytes = is_exact ? made.new_bytes : std::min(round_up(made.new_bytes, page_size), room);
      mapping.emplace(current.lock, aliases_, new_bytes, page_size);
      withhold(*mapping, made, wanted, own);
    }
    const bool mapped = mapping->run(made.base, [&](extent span) CUPOOL_LOCKED {
      districts_.note_mapping(districts::of(wanted), span, span.base + made.rest, new_bytes);
    });
    if (!mapped) slack_.note_full_card();
    current.find_heap_again();  // Before the blocks beside the hole are free again, since it can release the
                                // mutex.
    return mapped;
  }

  block_growth map_above(run_request& wanted, block*& item, void*& pointer) override CUPOOL_LOCKED {
    attempt& current = wanted.current;
    if (!has_hole_above(wanted)) {
      block_carrier carrier{current, aliases_, *item};
      if (!carrier.is_worthwhile()) return block_growth::better_copied;
      // The pages that its old ends leave free must not pile up.
      if (carrier.added_bytes() >
          std::min(headroom(wanted) + overdraft(cache_), room_for_pages(cache_, cache_.store.capacity))) {
        release(current.lock, carrier.added_bytes(), waiting::forbidden);
        current.find_heap_again();
      }
      block* const moved = carrier.run();
      if (moved == nullptr) return block_growth::better_copied;
      pointer = (item = moved)->pointer();
      current.flush();
    }
    const std::size_t added = round_up(item->live_size() + current.wanted.size(), block_spacing) - item->size;
    run_request above{current, *this, added, wanted.exhausted ? pressure::exhaustion : pressure::none, item};
    return serve(above) != nullptr ? block_growth::done : block_growth::no_room;
  }

  bool has_hole_above(run_request& wanted) CUPOOL_LOCKED {
    const heap_lock lock{wanted.current.own_heap()};
    return choose_hole(wanted, districts_, holes::open).base != 0;
  }

  [[nodiscard]] bool is_beyond_threshold(const attempt& current) const noexcept CUPOOL_LOCKED {
    const segment_store& store = cache_.store;
    return store.threshold != SIZE_MAX &&
           store.room_below_threshold() < round_up(next_segment_size(current), zone) + store.transit_bytes();
  }

  [[nodiscard]] std::size_t room_for(const run_request& wanted) const noexcept CUPOOL_LOCKED {
    const std::size_t limit = cache_.store.capacity;
    return room_for_pages(cache_, wanted.exhausted ? segment_store::with_margin(limit) : limit);
  }

  /// Whether the limit would let the request's heap have what is not its own yet.
  [[nodiscard]] bool fits_heaps(const run_request& wanted,
                                const page_plan& made) const noexcept CUPOOL_LOCKED {
    std::size_t own_bytes = 0;
    const stream_heap& own = wanted.current.own_heap();
    for (const block* item : made.beside) own_bytes += &owner_of(*item) == &own ? item->size : 0;
    for (const free_stretch& pages : made.moved)
      own_bytes += &owner_of(*pages.within) == &own ? pages.span.size : 0;
    return saturating_minus(wanted.size, own_bytes) <= room_in_heaps(cache_);
  }

  [[nodiscard]] std::size_t limited(std::size_t page_size) const noexcept CUPOOL_LOCKED {
    return std::min(page_size, largest_page_of(cache_));
  }

  /// Zero unless importers, who pay for each page, matter more than the gaps that large pages can leave. What
  /// is loaded before anything has been freed, such as a model's weights, tends to stay.
  std::size_t page_size_for_importers(const run_request& wanted, std::size_t new_bytes,
                                      std::size_t quick) noexcept CUPOOL_LOCKED {
    if (!cache_.can.remapper->is_shareable()) return 0;
    is_loading_ =
        is_loading_ && live_bytes(wanted) - wanted.current.wanted.size() + zone >= slack_.peak_with(0);
    if (new_bytes >= large_shared_block) return limited(largest_page);
    return is_loading_ ? std::max(quick, new_bytes >= largest_page / 2 ? limited(largest_page / 2) : 0) : 0;
  }

  /// Large pages are quick to map, but each gap between live blocks can strand a part of one.
  std::size_t page_size_for(const run_request& wanted, std::size_t new_bytes) noexcept CUPOOL_LOCKED {
    // Each growing block has a last page of its own.
    if (wanted.grown != nullptr)
      return limited(page_size_within((wanted.grown->size + wanted.size) / steps_in_growth));
    const std::size_t peak = slack_.peak_with(live_bytes(wanted)), limit = cache_.store.capacity;
    const bool is_passing = slack_.is_trimmed_often();
    if (is_passing && new_bytes > 2 * largest_page && !is_bounded(cache_)) return passing_page;
    // Threads hold each other up in the driver.
    if (is_passing || cache_.heaps.threads() > 2)
      return limited(districts_.page_size_in_haste(wanted, new_bytes));
    const std::size_t quick =
        limited(districts_.page_size(wanted, new_bytes, limit != SIZE_MAX ? limit : peak));
    if (const std::size_t shared = page_size_for_importers(wanted, new_bytes, quick)) return shared;
    const std::size_t fine = page_size_within(std::max(largest_medium_block, peak / fine_pages_in_peak));
    return fine < quick && slack_.buy_pages(new_bytes / fine + 1) ? fine : quick;
  }

  void withhold(page_mapping& mapping, const page_plan& made, const run_request& wanted,
                stream_heap& own) CUPOOL_LOCKED CUPOOL_REQUIRES(own.lock) {
    stream_heap& commons = cache_.heaps.commons();
    const heap_lock lock{commons};
    for (block* item : made.beside)
      &owner_of(*item) == &own ? mapping.keep(own, *item) : mapping.keep(commons, *item);
    for (const free_stretch& pages : made.moved) {
      slack_.note_moves(cache_.can.remapper->count_pages_in(pages.span), wanted.size);
      if (&owner_of(*pages.within) == &commons) {
        mapping.move(commons, pages);
        continue;
      }
      mapping.move(own, pages);
      // The old addresses are unmapped behind this fence, or a context fence.
      if (&own == wanted.current.eager_heap() && !own.is_loose) wanted.current.lock.fence(own);
    }
  }

  void unmap_old_addresses(attempt& current) CUPOOL_LOCKED {
    if (aliases_.need_a_context_fence(cache_)) fence_contexts_in(current);
    if (aliases_.unmap_finished(current.lock)) current.find_heap_again();
  }

  [[nodiscard]] std::vector<free_stretch> free_pages(std::size_t enough) const CUPOOL_LOCKED {
    stream_heap& commons = cache_.heaps.commons();
    const heap_lock lock{commons};
    return free_pages_of(cache_, commons, enough);
  }

  districts districts_ CUPOOL_POOL_GUARDED;
  bool is_loading_ CUPOOL_POOL_GUARDED = true;

  alias_list aliases_;
  threshold_wait threshold_wait_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
