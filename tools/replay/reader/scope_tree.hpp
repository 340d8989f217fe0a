// Numbers a trace's scopes by their paths, and keeps their figures.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cupool/detail/base/sizes.hpp>
#include <deque>
#include <functional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "reader/scope_field.hpp"
#include "scope.hpp"

namespace cupool::replay {

/// Wherever a scope's number is taken or given, it may be `no_scope`.
class scope_tree {
 public:
  /// Adds the scope, and its ancestors, if they are new.
  std::uint32_t number(const scope_field& path) {
    std::uint32_t at = no_scope;
    for (std::size_t level = 0; level < path.depth(); ++level) {
      const std::uint32_t known = child(at, path.name(level));
      at = known != no_scope ? known : add(at, path.name(level));
    }
    return at;
  }

  void count_allocation(std::uint32_t innermost, std::uint64_t bytes) {
    upwards_from(innermost, [&](scope& each) {
      ++each.allocations;
      ++each.unfreed_blocks;
      each.unfreed_bytes += bytes;
      each.live_peak = std::max(each.live_peak, each.unfreed_bytes);
    });
  }

  void count_free(std::uint32_t innermost, std::uint64_t bytes) {
    upwards_from(innermost, [&](scope& each) {
      --each.unfreed_blocks;
      each.unfreed_bytes -= bytes;
    });
  }

  void count_failure(std::uint32_t innermost) {
    upwards_from(innermost, [](scope& each) { ++each.failures; });
  }

  struct likeness {
    bool known = false;
    bool begins_another = false;  ///< A sibling has a longer name that starts with this one.
  };

  /// Looks at every scope. Only a name that goes on with `next` counts as longer. `path` has a name.
  [[nodiscard]] likeness compare(const scope_field& path, std::string_view next) const {
    std::uint32_t parent = no_scope;
    for (std::size_t level = 0; level + 1 < path.depth(); ++level) {
      parent = child(parent, path.name(level));
      if (parent == no_scope) return {};
    }
    const std::string_view name = path.name(path.depth() - 1);
    const std::string start = std::string{name}.append(next);
    return {child(parent, name) != no_scope,
            std::any_of(scopes_.begin(), scopes_.end(), [&](const scope& each) {
              return each.parent == parent && each.name != name && starts_with(each.name, start);
            })};
  }

  [[nodiscard]] bool empty() const { return scopes_.empty(); }

  std::deque<scope> finish() && { return std::move(scopes_); }

 private:
  static std::size_t hash(std::uint32_t parent, std::string_view name) {
    return std::hash<std::string_view>{}(name) + parent * detail::fibonacci_hash;
  }

  [[nodiscard]] std::uint32_t child(std::uint32_t parent, std::string_view name) const {
    for (auto [entry, end] = by_hash_.equal_range(hash(parent, name)); entry != end; ++entry) {
      const scope& found = scopes_[entry->second];
      if (found.parent == parent && found.name == name) return entry->second;
    }
    return no_scope;
  }

  std::uint32_t add(std::uint32_t parent, std::string_view name) {
    if (scopes_.size() == no_scope) throw bad_input("the file has too many scopes");
    const auto added = static_cast<std::uint32_t>(scopes_.size());
    scopes_.push_back({std::string{name}, parent});
    by_hash_.emplace(hash(parent, name), added);
    return added;
  }

  template <class Change>
  void upwards_from(std::uint32_t innermost, Change change) {
    for (std::uint32_t at = innermost; at != no_scope; at = scopes_[at].parent) change(scopes_[at]);
  }

  std::deque<scope> scopes_;
  std::unordered_multimap<std::size_t, std::uint32_t> by_hash_;  // So that no name is stored twice.
};

}  // namespace cupool::replay
