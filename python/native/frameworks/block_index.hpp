// Blocks by address. Most are freed before anyone asks for their order, so they are sorted only then.
#pragma once

#include <unordered_map>

#include "change_log.hpp"
#include "segment_map.hpp"

namespace cupool::python {

/// `Block` has a `size`. A pointer to one lasts until the next call.
template <class Block>
class block_index {
 public:
  using sorted_map = std::map<std::uintptr_t, Block>;

  /// It tells `changes` what enters and leaves the sorted map.
  explicit block_index(change_log& changes) noexcept : changes_{changes} {}

  /// No block starts there.
  Block& insert(std::uintptr_t address) {
    if (spare_.empty()) return recent_[address];
    spare_.key() = address;
    return recent_.insert(std::move(spare_)).position->second;
  }

  /// Null unless one starts there.
  [[nodiscard]] Block* find(std::uintptr_t address) noexcept {
    if (const auto found = recent_.find(address); found != recent_.end()) return &found->second;
    const auto found = sorted_.find(address);
    return found != sorted_.end() ? &found->second : nullptr;
  }

  /// The block that has `address` and its start, or null.
  [[nodiscard]] std::pair<Block*, std::uintptr_t> find_around(std::uintptr_t address) {
    if (Block* const exact = find(address)) return {exact, address};
    sorted();
    const auto found = entry_around(sorted_, address);
    if (found == sorted_.end()) return {};
    return {&found->second, found->first};
  }

  /// Its record may stay for the next block, so the caller first drops what that owns.
  void erase(std::uintptr_t address) noexcept {
    spare_ = recent_.extract(address);
    if (spare_.empty()) changes_.note({address, sorted_.extract(address).mapped().size});
  }

  const sorted_map& sorted() {
    for (auto next = recent_.begin(); next != recent_.end(); next = recent_.erase(next)) {
      changes_.note({next->first, next->second.size});
      sorted_.emplace(next->first, std::move(next->second));
    }
    return sorted_;
  }

 private:
  change_log& changes_;
  std::unordered_map<std::uintptr_t, Block> recent_;
  typename decltype(recent_)::node_type spare_;
  sorted_map sorted_;
};

}  // namespace cupool::python
