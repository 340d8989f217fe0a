// The free stretches of an arena. Unlike the cache's heap, it can hand out a block at a given address, as
// restoring a checkpoint needs.
#pragma once

#include <set>

#include "../segment_map.hpp"

namespace cupool::python {

class free_ranges {
 public:
  /// From the smallest up. Each is a size and an address.
  [[nodiscard]] const std::set<std::pair<std::size_t, std::uintptr_t>>& by_size() const noexcept {
    return by_size_;
  }

  /// The smallest stretch with room, and the lowest among equals. Empty if there is none.
  [[nodiscard]] extent best_fit(std::size_t size) const noexcept {
    const auto found = by_size_.lower_bound({size, 0});
    return found != by_size_.end() ? extent{found->second, found->first} : extent{};
  }

  [[nodiscard]] extent around(std::uintptr_t address) const noexcept {
    const auto found = entry_around(by_address_, address);
    return found != by_address_.end() ? extent{found->first, found->second.size} : extent{};
  }

  [[nodiscard]] bool contains(extent span) const noexcept { return around(span.base).end() >= span.end(); }

  /// Merges it with its neighbours, as far as they lie in `bounds`.
  void add(extent freed, extent bounds) {
    const extent lower = freed.base != bounds.base ? around(freed.base - 1) : extent{};
    const extent upper = freed.end() != bounds.end() ? around(freed.end()) : extent{};
    erase(lower);
    erase(upper);
    insert({freed.base - lower.size, lower.size + freed.size + upper.size});
  }

  /// All of it is free.
  void remove(extent taken) {
    const extent whole = around(taken.base);
    erase(whole);
    insert({whole.base, taken.base - whole.base});
    insert({taken.end(), whole.end() - taken.end()});
  }

 private:
  struct stretch {
    std::size_t size;
  };

  void insert(extent span) {
    if (span.size == 0) return;
    by_address_.emplace(span.base, stretch{span.size});
    by_size_.emplace(span.size, span.base);
  }

  void erase(extent span) noexcept {
    if (span.size == 0) return;
    by_address_.erase(span.base);
    by_size_.erase({span.size, span.base});
  }

  std::map<std::uintptr_t, stretch> by_address_;
  std::set<std::pair<std::size_t, std::uintptr_t>> by_size_;
};

}  // namespace cupool::python
