// A framework pool's figures and snapshots, read from its inventory.
#pragma once

#include "framework_pool.hpp"

namespace cupool::python {

/// The whole pages of 2 MiB in a stretch.
constexpr extent whole_zones_in(extent span) noexcept {
  const std::uintptr_t base = detail::round_up(span.base, detail::zone);
  return {base, detail::saturating_minus(span.end() / detail::zone * detail::zone, base)};
}

/// `Interface` is or extends `memory_books`.
template <class Interface>
class reporting : public Interface {
 public:
  explicit reporting(framework_pool& pool) noexcept : pool_{pool} {}

  figures read_figures() override {
    const pool_statistics now = catch_up();
    figures result = pool_.books().open([&](figures& kept, const auto& segments, const auto& blocks) {
      count_scraps(kept, segments, blocks);
      return kept;
    });
    // The driver's pool reserves more than the cache has taken from it.
    counters& reserved = result.reserved_bytes;
    reserved.change(false, std::max<std::int64_t>(
                               static_cast<std::int64_t>(now.reserved_bytes) - reserved.all.current, 0));
    reserved.all.peak = std::max(reserved.all.peak, static_cast<std::int64_t>(now.peak_reserved_bytes));
    return result;
  }

  void reset_peaks() override {
    catch_up();
    pool_.pool().set_attribute(attributes::reserved_mem_high, 0);
    reset([](counter& item) { item.peak = item.current; });
  }

  void reset_totals() override {
    catch_up();
    reset([](counter& item) { item.added = item.removed = 0; });
    pool_.books().open([](figures& kept, const auto&, const auto&) {
      kept.retries = kept.failures = kept.device_waits = 0;
    });
  }

  std::vector<segment_report> snapshot(pool_id only) override {
    catch_up();
    const bool fixed_only = shows_only_fixed_segments();
    return pool_.books().open([&](figures& kept, const auto& segments, const auto& blocks) {
      std::vector<segment_report> result;
      for (const auto& [base, item] : segments) {
        if ((only != no_private_pool && item.label.pool != only) || (fixed_only && !item.label.fixed))
          continue;
        result.push_back({base, item.size, item.label, item.serial, blocks_in({base, item.size}, blocks)});
      }
      const auto active = static_cast<std::size_t>(kept.active_bytes.all.current);
      pool_.books().announce({event::kind::snapshot, 0, active, {only}, {}});
      return result;
    });
  }

 protected:
  ~reporting() = default;

  /// Ends the frees whose streams have finished.
  virtual pool_statistics catch_up() {
    detail::require_driver_usable();
    const pool_statistics now = pool_.statistics();
    pool_.books().settle(pool_.pool(), /*now=*/true);
    return now;
  }

  [[nodiscard]] virtual bool shows_only_fixed_segments() const noexcept { return false; }

  framework_pool& pool_;

 private:
  static std::vector<block_report> blocks_in(extent span, const inventory::block_map& blocks) {
    using status = block_report::status;
    std::vector<block_report> result;
    std::uintptr_t next = span.base;
    for (auto entry = blocks.lower_bound(next); entry != blocks.end() && entry->first < span.end(); ++entry) {
      const auto& [address, item] = *entry;
      if (address != next) result.push_back({address - next});
      result.push_back({item.size, item.requested, item.pending ? status::pending : status::live, item.site});
      next = address + item.size;
    }
    if (next != span.end()) result.push_back({span.end() - next});
    return result;
  }

  /// A page can lie in several segments, so a gap runs on into the next one that touches it. But the cache
  /// keeps all of a small segment that has a block.
  void count_scraps(figures& kept, const segment_map::map& segments,
                    const inventory::block_map& blocks) const {
    counters count, bytes;
    auto block = blocks.begin();
    std::uintptr_t gap_start = 0;
    bool runs_on = false;
    const auto is_kept = [&](segment_map::map::const_iterator entry) {
      if (!goes_whole(entry->second.label)) return false;
      const auto first = blocks.lower_bound(entry->first);
      return first != blocks.end() && first->first < entry->first + entry->second.size;
    };
    for (auto entry = segments.begin(); entry != segments.end(); ++entry) {
      const extent span{entry->first, entry->second.size};
      const segment_label& label = entry->second.label;
      const auto end_gap = [&](std::uintptr_t end) {
        const extent gap{gap_start, end - gap_start};
        const std::size_t scrap = gap.size - releasable_in(gap, span, label);
        count.change(label.small, scrap != 0 ? 1 : 0);
        bytes.change(label.small, static_cast<std::int64_t>(scrap));
      };
      if (!runs_on) gap_start = span.base;
      for (; block != blocks.end() && block->first < span.end(); ++block) {
        end_gap(block->first);
        gap_start = block->first + block->second.size;
      }
      const auto next = std::next(entry);
      runs_on = !label.fixed && next != segments.end() && next->first == span.end() &&
                !next->second.label.fixed && !is_kept(entry) && !is_kept(next);
      if (!runs_on) end_gap(span.end());
    }
    for (const auto& [old, now] : {std::pair{&kept.scraps, &count}, std::pair{&kept.scrap_bytes, &bytes}}) {
      for (counter counters::* part : {&counters::all, &counters::small, &counters::large})
        (old->*part).change((now->*part).current - (old->*part).current);
    }
  }

  [[nodiscard]] std::size_t releasable_in(extent gap, extent segment,
                                          const segment_label& label) const noexcept {
    if (label.fixed) return gap.size == segment.size ? gap.size : 0;
    const detail::page_map* const pages = pool_.pool().pages();
    if (gap.size < detail::zone || pages == nullptr || label.pool != no_private_pool)
      return whole_zones_in(gap).size;
    return pages->whole_pages_in(gap, SIZE_MAX).size;
  }

  template <class Reset>
  void reset(Reset apply) {
    pool_.books().open([&](figures& kept, const auto&, const auto&) {
      auto& pools = kept.reserved_by_pool;
      const auto is_gone = [](const auto& entry) { return entry.second.all.current == 0; };
      pools.erase(std::remove_if(pools.begin(), pools.end(), is_gone), pools.end());
      std::vector<counters*> all{&kept.live_blocks,    &kept.live_bytes,   &kept.requested_bytes,
                                 &kept.active_blocks,  &kept.active_bytes, &kept.segments,
                                 &kept.reserved_bytes, &kept.scraps,       &kept.scrap_bytes};
      for (auto& [pool, reserved] : pools) all.push_back(&reserved);
      apply(kept.acquisitions);
      for (counters* group : all) {
        for (counter* item : {&group->all, &group->small, &group->large}) apply(*item);
      }
    });
  }
};

/// For a pool that has nothing beside its cache.
class cache_books final : public reporting<memory_books> {
 public:
  using reporting::reporting;
};

}  // namespace cupool::python
