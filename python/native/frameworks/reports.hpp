// A framework pool's figures and snapshots, read from its inventory.
#pragma once

#include "framework_pool.hpp"
#include "scrap_tally.hpp"

namespace cupool::python {

/// `Interface` is or extends `memory_books`.
template <class Interface>
class reporting : public Interface {
 public:
  explicit reporting(framework_pool& pool) : pool_{pool} {}

  figures read_figures() override {
    const pool_statistics now = catch_up();
    figures result = pool_.books().open([&](figures& kept, const auto& segments, const auto& blocks) {
      // With more changes than that, counting everything is as quick.
      scraps_.update(kept, segments, blocks,
                     pool_.books().take_changes((segments.size() + blocks.size()) / 8 + 64));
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
    pool_.lifetime_peaks();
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

  /// The map that has a page at `address`, or null.
  [[nodiscard]] virtual const detail::page_map* pages_at(std::uintptr_t /*address*/) const noexcept {
    return nullptr;
  }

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

  /// Memory that is not on pages goes in steps of the driver's granularity at best.
  [[nodiscard]] std::size_t whole_pages_in(extent gap) const noexcept {
    if (const detail::page_map* const pages = pages_at(gap.base))
      return pages->whole_pages_in(gap, SIZE_MAX).size;
    return detail::saturating_minus(gap.end() / detail::zone * detail::zone,
                                    detail::round_up(gap.base, detail::zone));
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
      apply(kept.on_device);
      for (counters* group : all) {
        for (counter* item : {&group->all, &group->small, &group->large}) apply(*item);
      }
    });
  }

  scrap_tally scraps_{[this](extent gap) { return whole_pages_in(gap); }};
};

/// For a pool that has nothing beside its cache.
class cache_books final : public reporting<memory_books> {
 public:
  using reporting::reporting;
};

}  // namespace cupool::python
