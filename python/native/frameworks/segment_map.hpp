// A pool's segments as PyTorch's tools expect them: neighbouring pages of one use are one segment.
#pragma once

#include <climits>
#include <cupool/detail/base/extent.hpp>
#include <map>
#include <tuple>

#include "engine.hpp"

namespace cupool::python {

using detail::extent;

/// The entry of a map by address whose `size` covers `address`, or the map's end.
template <class Map>
auto entry_around(Map& entries, std::uintptr_t address) noexcept {
  auto found = entries.upper_bound(address);
  if (found == entries.begin()) return entries.end();
  --found;
  return address - found->first < found->second.size ? found : entries.end();
}

/// Whether one block keeps all of such a segment.
inline bool goes_whole(const segment_label& label) noexcept {
  return label.fixed || (label.small && label.pool == no_private_pool);
}

class segment_map {
 public:
  struct segment {
    std::size_t size;
    segment_label label;
    std::int32_t serial;  ///< NCCL registers a pool's segments in this order, on every rank.
  };
  using map = std::map<std::uintptr_t, segment>;

  [[nodiscard]] const map& all() const noexcept { return segments_; }

  /// Returns the change in their number, as `remove` does.
  int add(extent span, const segment_label& label) {
    const std::size_t before = segments_.size();
    serial_ = serial_ % INT32_MAX + 1;
    auto added = segments_.emplace(span.base, segment{span.size, label, serial_}).first;
    if (added != segments_.begin() && join_next(std::prev(added))) added = entry_around(segments_, span.base);
    join_next(added);
    return static_cast<int>(segments_.size() - before);
  }

  /// `span` lies in one segment.
  int remove(extent span) {
    const std::size_t before = segments_.size();
    const auto found = entry_around(segments_, span.base);
    segment upper = found->second;
    upper.size = found->first + upper.size - span.end();
    if (upper.size != 0) segments_.emplace(span.end(), upper);
    found->second.size = span.base - found->first;
    if (found->second.size == 0) segments_.erase(found);
    return static_cast<int>(segments_.size() - before);
  }

 private:
  bool join_next(map::iterator lower) noexcept {
    const auto upper = std::next(lower);
    if (upper == segments_.end() || lower->first + lower->second.size != upper->first) return false;
    const auto key = [](const segment_label& of) { return std::tie(of.pool, of.stream, of.small, of.fixed); };
    if (goes_whole(lower->second.label) || key(lower->second.label) != key(upper->second.label)) return false;
    lower->second.size += upper->second.size;
    segments_.erase(upper);
    return true;
  }

  map segments_;
  std::int32_t serial_ = 0;
};

}  // namespace cupool::python
