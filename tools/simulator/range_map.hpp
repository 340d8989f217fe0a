// A value for each range of addresses.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>

namespace cupool::simulator {

struct range {
  std::uintptr_t begin;
  std::uintptr_t end;

  [[nodiscard]] std::size_t size() const { return end - begin; }

  static range of(const void* pointer, std::size_t bytes) {
    const auto begin = reinterpret_cast<std::uintptr_t>(pointer);
    return {begin, begin + bytes};
  }
};

template <class Value>
class range_map {
 public:
  /// Visits the values that overlap `where`.
  template <class Visit>
  void inspect(range where, Visit visit) const {
    for (auto it = pieces_.upper_bound(where.begin); it != pieces_.end() && it->second.begin < where.end;
         ++it) {
      visit(it->second.value);
    }
  }

  /// The same, with the part of `where` that each covers.
  template <class Visit>
  void inspect_parts(range where, Visit visit) const {
    for (auto it = pieces_.upper_bound(where.begin); it != pieces_.end() && it->second.begin < where.end;
         ++it)
      visit(range{std::max(where.begin, it->second.begin), std::min(where.end, it->first)}, it->second.value);
  }

  /// Visits values that cover exactly `where`, making empty ones for the gaps.
  template <class Visit>
  void update(range where, Visit visit) {
    cut(where.end);
    auto it = cut(where.begin);
    for (std::uintptr_t at = where.begin; at < where.end; at = (it++)->first) {
      if (it == pieces_.end() || it->second.begin > at) {
        const bool last = it == pieces_.end() || it->second.begin > where.end;
        it = pieces_.emplace_hint(it, last ? where.end : it->second.begin, piece{at, {}});
      }
      visit(it->second.value);
    }
  }

  void assign(range where, Value value) {
    pieces_.emplace_hint(clear(where), where.end, piece{where.begin, std::move(value)});
  }

  auto clear(range where) {
    const auto first = cut(where.begin);
    if (first == pieces_.end() || first->second.begin >= where.end) return first;
    const auto last = cut(where.end);
    return pieces_.erase(pieces_.upper_bound(where.begin), last);
  }

 private:
  struct piece {
    std::uintptr_t begin;
    Value value;
  };

  /// Returns the first piece that begins at or after `at`.
  auto cut(std::uintptr_t at) {
    const auto it = pieces_.upper_bound(at);
    if (it != pieces_.end() && it->second.begin < at) {
      pieces_.emplace_hint(it, at, it->second);
      it->second.begin = at;
    }
    return it;
  }

  std::map<std::uintptr_t, piece> pieces_;  ///< By their ends.
};

}  // namespace cupool::simulator
