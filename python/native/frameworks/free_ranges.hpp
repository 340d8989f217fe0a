// The free stretches of memory that lies outside the cache's heaps. Unlike those, it can hand out a block at
// a given address, as restoring a checkpoint needs.
#pragma once

#include <map>
#include <set>
#include <tuple>

#include "segment_map.hpp"

namespace cupool::python {

class free_ranges {
 public:
  struct stretch {
    std::size_t size;
    std::uint64_t rank = 0;  ///< Decides among equal sizes, before the address does.
    std::uintptr_t base = 0;

    [[nodiscard]] extent span() const noexcept { return {base, size}; }
    friend bool operator<(const stretch& a, const stretch& b) noexcept {
      return std::tie(a.size, a.rank, a.base) < std::tie(b.size, b.rank, b.base);
    }
  };

  /// From the smallest up.
  [[nodiscard]] const std::set<stretch>& by_size() const noexcept { return by_size_; }

  /// The first stretch with room. Empty if there is none.
  [[nodiscard]] extent best_fit(std::size_t size) const noexcept {
    const auto found = by_size_.lower_bound({size});
    return found != by_size_.end() ? found->span() : extent{};
  }

  [[nodiscard]] extent around(std::uintptr_t address) const noexcept {
    const auto found = entry_around(by_address_, address);
    return found != by_address_.end() ? found->second.span() : extent{};
  }

  [[nodiscard]] bool contains(extent span) const noexcept { return around(span.base).end() >= span.end(); }

  /// Merges it with its neighbours, as far as they lie in `bounds`.
  void add(extent freed, extent bounds, std::uint64_t rank = 0) {
    const extent lower = freed.base != bounds.base ? around(freed.base - 1) : extent{};
    const extent upper = freed.end() != bounds.end() ? around(freed.end()) : extent{};
    erase(lower);
    erase(upper);
    insert({lower.size + freed.size + upper.size, rank, freed.base - lower.size});
  }

  /// All of it is free.
  void remove(extent taken) {
    const stretch whole = entry_around(by_address_, taken.base)->second;
    erase(whole.span());
    insert({taken.base - whole.base, whole.rank, whole.base});
    insert({whole.span().end() - taken.end(), whole.rank, taken.end()});
  }

 private:
  void insert(const stretch& added) {
    if (added.size == 0) return;
    by_address_.emplace(added.base, added);
    by_size_.insert(added);
  }
  void erase(extent span) noexcept {
    if (span.size != 0) by_size_.erase(by_address_.extract(span.base).mapped());
  }

  std::map<std::uintptr_t, stretch> by_address_;
  std::set<stretch> by_size_;
};

}  // namespace cupool::python
