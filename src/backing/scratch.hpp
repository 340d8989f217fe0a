// The pages that a group of graphs shares.
//
// Nothing says at an allocation whether its block will outlive the capture, and nothing tells of the
// capture's end. So every block starts on a page of its own. If the capture frees it, shared pages take that
// page's place. This is safe because no graph can run before its capture has ended.
//
// Handing out shared pages at the allocation would save that work. But a block that then outlived its capture
// would lie in an earlier graph's scratch, and that graph's next launch would overwrite it. So no live block
// is ever on a shared page, which test/core/groups.cpp checks.
//
// A captured copy or set uses whatever is mapped at its launch. A GPU test pins that.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "page_map.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Keeps no page alive: each lasts as long as a graph has it mapped.
class scratch_group {
 private:
  friend class graph_scratch;

  mutex mutex_;  ///< Held during the driver's calls. It also guards each graph's part.
  std::map<std::uint64_t, std::weak_ptr<page_slot>> pages_;  ///< By a serial number.
  std::uint64_t last_serial_ = 0;
};

/// One graph's part in a group. Thread-safe. Destroying it unmaps its addresses, and so can block.
class graph_scratch {
 public:
  /// When a block was in use, on a clock that orders the allocations and frees of one lane.
  struct lifetime {
    const void* lane;
    std::uint64_t born, freed;
  };

  const std::shared_ptr<scratch_group> group;

  graph_scratch(std::shared_ptr<scratch_group> joined, page_map& map) noexcept
      : group{std::move(joined)}, map_{map} {}
  graph_scratch(const graph_scratch&) = delete;
  graph_scratch& operator=(const graph_scratch&) = delete;
  ~graph_scratch() {
    for (const extent span : spans_)
      map_.whole_pages_in(span, 1).size != 0 ? map_.unmap(span) : map_.addresses.give_back(span);
  }

  /// Puts shared pages under the freed block at `span`, and creates at most `room` bytes of them. Unless that
  /// is refused, the addresses are this graph's from now on.
  page_map::replacement share(extent span, lifetime when, std::size_t room) noexcept CUPOOL_UNLOCKED try {
    const mutex_lock lock{group->mutex_};
    const std::size_t count = span.size / zone;
    std::vector<use>& uses = lanes_[when.lane];
    // Of the pages that the lane had finished with, the latest leave the most for blocks that were born
    // earlier.
    const auto last =
        std::partition_point(uses.begin(), uses.end(), [&](const use& u) { return u.freed < when.born; });
    const auto reused = std::min(last - uses.begin(), static_cast<std::ptrdiff_t>(count));
    const auto start = last - uses.begin() - reused;
    std::vector<shared_slot> pages;
    for (auto entry = last - reused; entry != last; ++entry) pages.push_back(entry->item);
    const std::uint64_t serial = add_unused_pages(pages, count, room);
    if (pages.size() != count) return page_map::replacement::refused;

    // Another thread's later free on this lane may have come first.
    when.freed = std::max(when.freed, uses.empty() ? 0 : uses.back().freed);
    make_room(uses, count);
    make_room(spans_, 1);
    const page_map::replacement outcome = map_.replace(span, pages);
    if (outcome == page_map::replacement::refused) return outcome;
    uses.erase(uses.begin() + start, uses.begin() + start + reused);
    for (shared_slot& one : pages) uses.push_back({std::move(one), when.freed});
    spans_.push_back(span);
    last_serial_ = serial;
    return outcome;
  } catch (...) {
    return page_map::replacement::refused;
  }

 private:
  struct use {
    shared_slot item;
    std::uint64_t freed;
  };

  template <class T>
  static void make_room(std::vector<T>& in, std::size_t more) {
    if (in.capacity() < in.size() + more) in.reserve(2 * in.size() + more);
  }

  /// Those that this graph has not used yet, oldest first, and then new ones. Returns the last one's number.
  std::uint64_t add_unused_pages(std::vector<shared_slot>& to, std::size_t count, std::size_t room) const {
    auto& all = group->pages_;
    std::uint64_t serial = last_serial_;
    for (auto entry = all.upper_bound(serial); entry != all.end() && to.size() < count;) {
      serial = entry->first;
      shared_slot found = entry->second.lock();
      entry = found ? std::next(entry) : all.erase(entry);
      if (found) to.push_back(std::move(found));
    }
    if ((count - to.size()) * zone > room) return serial;
    while (to.size() < count)
      all.emplace(serial = ++group->last_serial_, to.emplace_back(map_.create_shared()));
    return serial;
  }

  page_map& map_;
  std::map<const void*, std::vector<use>> lanes_;  ///< The pages that each has used, by their last free.
  std::vector<extent> spans_;
  std::uint64_t last_serial_ = 0;  ///< It has used the group's pages up to this one.
};

}  // namespace detail
CUPOOL_END_NAMESPACE
