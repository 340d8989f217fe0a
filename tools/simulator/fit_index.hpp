// Ranges of addresses that merge where they touch, with a search for the best fit.
#pragma once

#include <map>
#include <set>
#include <simulator/range_map.hpp>

namespace cupool::simulator {

/// Each range has a value. A merged one gets the value that was added last.
template <class Value>
class fit_index {
 public:
  struct piece {
    range where;
    Value value;
  };

  [[nodiscard]] bool empty() const { return pieces_.empty(); }

  void add(range where, Value value = {}) {
    auto above = pieces_.lower_bound(where.begin);
    if (above != pieces_.end() && above->first == where.end) {
      where.end = above->second.where.end;
      above = erase(above);
    }
    if (above != pieces_.begin() && std::prev(above)->second.where.end == where.begin) {
      where.begin = std::prev(above)->first;
      erase(std::prev(above));
    }
    pieces_.emplace_hint(above, where.begin, piece{where, std::move(value)});
    by_size_.emplace(where.size(), where.begin);
  }

  /// The smallest that has `size` bytes and that `usable` accepts, or null.
  template <class Usable>
  [[nodiscard]] const piece* best_fit(std::size_t size, Usable usable) const {
    for (auto fit = by_size_.lower_bound({size, 0}); fit != by_size_.end(); ++fit) {
      const piece& found = pieces_.at(fit->second);
      if (usable(found)) return &found;
    }
    return nullptr;
  }

  /// Takes `size` bytes from the start of one of the pieces.
  range take(const piece& from, std::size_t size) {
    const piece whole = from;  // NOLINT(performance-unnecessary-copy-initialization): `from` is erased.
    erase(pieces_.find(whole.where.begin));
    const range taken{whole.where.begin, whole.where.begin + size};
    if (taken.end != whole.where.end) add({taken.end, whole.where.end}, whole.value);
    return taken;
  }

  template <class Leaves>
  void remove_if(Leaves leaves) {
    for (auto it = pieces_.begin(); it != pieces_.end();) it = leaves(it->second) ? erase(it) : std::next(it);
  }

 private:
  using map = std::map<std::uintptr_t, piece>;

  typename map::iterator erase(typename map::iterator gone) {
    by_size_.erase({gone->second.where.size(), gone->first});
    return pieces_.erase(gone);
  }

  map pieces_;
  std::set<std::pair<std::size_t, std::uintptr_t>> by_size_;
};

}  // namespace cupool::simulator
