// Freed blocks that a graph may still use, as it does a library's workspace.
//
// PyTorch and CuPy leave such memory at its address, and give it only to its own stream, until their cache is
// emptied. So here a block stays live to the cache, and serves that stream's requests.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <vector>

#include "capture_log.hpp"
#include "free_ranges.hpp"

namespace cupool::python {

/// Thread-safe.
class anchored_blocks {
 public:
  /// Whose requests a block serves.
  struct owner {
    CUstream stream;
    unsigned long long stream_id;
    bool small;

    friend bool operator<(const owner& a, const owner& b) noexcept {
      return std::tie(a.stream_id, a.small) < std::tie(b.stream_id, b.small);
    }
  };
  struct anchor {
    std::uintptr_t base;
    std::size_t size;
    owner user;
    capture_log::moment born;
  };

  [[nodiscard]] bool any() const noexcept { return any_; }

  void add(const anchor& freed) {
    const std::lock_guard lock{mutex_};
    anchors_.emplace(freed.base, freed);
    free_[freed.user].add({freed.base, freed.size}, {freed.base, freed.size});
    note_idle(freed);
    any_ = true;
  }

  /// Zero if no piece has room.
  std::uintptr_t take_piece(const owner& user, std::size_t size) {
    const std::lock_guard lock{mutex_};
    const auto found = free_.find(user);
    const std::uintptr_t base = found != free_.end() ? found->second.best_fit(size).base : 0;
    if (base != 0) found->second.remove({base, size});
    return base;
  }

  void return_piece(extent piece) {
    const std::lock_guard lock{mutex_};
    const anchor& whole = entry_around(anchors_, piece.base)->second;
    free_.at(whole.user).add(piece, {whole.base, whole.size});
    note_idle(whole);
  }

  /// Gives up those that have no live piece, and were born at `horizon` or later.
  std::vector<anchor> release_from(capture_log::moment horizon) {
    std::vector<anchor> released;
    const std::lock_guard lock{mutex_};
    if (idle_before_ <= horizon) return released;
    released.reserve(anchors_.size());
    idle_before_ = 0;
    for (auto next = anchors_.begin(); next != anchors_.end();) {
      const anchor item = (next++)->second;
      free_ranges& ranges = free_.at(item.user);
      if (!ranges.contains({item.base, item.size})) continue;
      if (item.born < horizon) {
        note_idle(item);
        continue;
      }
      ranges.remove({item.base, item.size});
      anchors_.erase(item.base);
      released.push_back(item);
    }
    if (anchors_.empty()) free_.clear();
    any_ = !anchors_.empty();
    return released;
  }

 private:
  void note_idle(const anchor& item) noexcept { idle_before_ = std::max(idle_before_, item.born + 1); }

  std::atomic<bool> any_{false};
  std::mutex mutex_;
  std::map<std::uintptr_t, anchor> anchors_;
  std::map<owner, free_ranges> free_;
  /// All that are idle were born before this. It spares most allocations a look at them.
  capture_log::moment idle_before_ = 0;
};

}  // namespace cupool::python
