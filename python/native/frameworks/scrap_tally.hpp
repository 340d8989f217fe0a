// Counts the *scraps*: free memory that its live neighbours keep reserved. Programs read that figure at every
// step, so only the gaps around what has changed are counted again.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <vector>

#include "inventory.hpp"

namespace cupool::python {

/// Needs the inventory open.
class scrap_tally {
 public:
  /// How much of a gap between blocks is whole pages.
  using page_counter = std::function<std::size_t(extent gap)>;

  explicit scrap_tally(page_counter in_whole_pages) : in_whole_pages_{std::move(in_whole_pages)} {}

  void update(figures& kept, const segment_map::map& segments, const inventory::block_map& blocks,
              std::vector<extent> changes) {
    std::sort(changes.begin(), changes.end(), [](extent a, extent b) { return a.base < b.base; });
    for (auto next = changes.begin(); next != changes.end();) {
      // From the start of a block to that of another, neither of which has changed.
      const auto first = blocks.lower_bound(next->base);
      const std::uintptr_t start = first != blocks.begin() ? std::prev(first)->first : 0;
      std::uintptr_t end = next->base;
      for (; next != changes.end() && next->base <= end; ++next) {
        const auto above = blocks.lower_bound(std::max(end, next->end()));
        end = above != blocks.end() ? above->first : SIZE_MAX;
      }
      forget({start, end - start});
      count({start, end - start}, segments, blocks);
    }
    for (const auto& [old, now] :
         {std::pair{&kept.scraps, &number_}, std::pair{&kept.scrap_bytes, &bytes_}}) {
      for (counter counters::* part : {&counters::all, &counters::small, &counters::large})
        (old->*part).change((now->*part).current - (old->*part).current);
    }
  }

 private:
  struct scrap {
    std::int64_t bytes;
    bool small;
  };

  void forget(extent stretch) noexcept {
    for (auto entry = scraps_.lower_bound(stretch.base);
         entry != scraps_.end() && entry->first < stretch.end(); entry = scraps_.erase(entry)) {
      number_.change(entry->second.small, -1);
      bytes_.change(entry->second.small, -entry->second.bytes);
    }
  }

  /// A page can lie in several segments, so a gap runs on into the next one that touches it. But the cache
  /// keeps all of a small segment that has a block.
  void count(extent stretch, const segment_map::map& segments, const inventory::block_map& blocks) {
    const auto is_kept = [&](segment_map::map::const_iterator entry) {
      if (!goes_whole(entry->second.label)) return false;
      const auto first = blocks.lower_bound(entry->first);
      return first != blocks.end() && first->first < entry->first + entry->second.size;
    };
    auto block = blocks.lower_bound(stretch.base);
    auto entry = segments.upper_bound(stretch.base);
    if (entry != segments.begin()) --entry;
    std::uintptr_t gap_start = 0;
    for (bool runs_on = false; entry != segments.end(); ++entry) {
      const extent span{entry->first, entry->second.size};
      const segment_label& label = entry->second.label;
      if (!runs_on) gap_start = std::max(span.base, stretch.base);
      for (; block != blocks.end() && block->first < span.end(); ++block) {
        add({gap_start, block->first - gap_start}, span, label);
        if (block->first >= stretch.end()) return;
        gap_start = block->first + block->second.size;
      }
      const auto next = std::next(entry);
      runs_on = !label.fixed && next != segments.end() && next->first == span.end() &&
                !next->second.label.fixed && !is_kept(entry) && !is_kept(next);
      if (!runs_on) add({gap_start, detail::saturating_minus(span.end(), gap_start)}, span, label);
    }
  }

  void add(extent gap, extent segment, const segment_label& label) {
    const std::size_t releasable = label.fixed                ? (gap.size == segment.size ? gap.size : 0)
                                   : gap.size >= detail::zone ? in_whole_pages_(gap)
                                                              : 0;
    const auto bytes = static_cast<std::int64_t>(gap.size - releasable);
    if (bytes == 0) return;
    scraps_.emplace(gap.base, scrap{bytes, label.small});
    number_.change(label.small, 1);
    bytes_.change(label.small, bytes);
  }

  const page_counter in_whole_pages_;
  std::map<std::uintptr_t, scrap> scraps_;  ///< By the start of their gap.
  counters number_, bytes_;
};

}  // namespace cupool::python
