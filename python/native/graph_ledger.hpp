// For the PyTorch plug-in: keeps alive the tensors that one graph passes to another.
//
// A pool ties a block to the captures that allocate and free it. PyTorch promises more: a tensor from one
// capture stays valid for every later graph in the same `pool=`, even after the tensor and the first graph
// are gone. cuBLAS workspaces pass between graphs in the same way.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cupool/detail/driver/capture_gate.hpp>
#include <cupool/detail/pool/access.hpp>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

namespace cupool::python {

using detail::pool_access;

/// PyTorch's MempoolId_t, which names the graphs that were captured with one `pool=`.
using graph_group = std::pair<unsigned long long, unsigned long long>;

/// One for each device. PyTorch has at most one capture open there.
class graph_ledger {
 public:
  explicit graph_ledger(const pool_access& pool) noexcept : pool_{pool} {}

  [[nodiscard]] bool capturing() const noexcept { return capturing_; }

  void begin_capture(graph_group id) {
    pool_.fence_loose_memory();
    announced_.emplace();
    const std::lock_guard lock{mutex_};
    group& joined = groups_[id];
    ++joined.graphs;
    joined.last_capture = ++captures_;
    open_group_ = id;
    capturing_ = true;
  }

  void end_capture() noexcept {
    capturing_ = false;
    announced_.reset();
  }

  /// If PyTorch has not reported that end, it will not report the graph's either.
  void end_failed_capture() noexcept {
    if (capturing_) graph_destroyed(open_group_);
    end_capture();
  }

  void graph_destroyed(graph_group id) noexcept {
    const std::lock_guard lock{mutex_};
    const auto found = groups_.find(id);
    if (found != groups_.end() && --found->second.graphs == 0) groups_.erase(found);
  }

  void after_allocation_in_capture(void* pointer) {
    if (!capturing_) return;
    const std::lock_guard lock{mutex_};
    born_in_[pointer] = captures_;
    has_blocks_ = true;
  }

  /// Says whether it keeps the block until a wait for the device. The free then needs no stream, and must use
  /// none: that of a conditional node's body is destroyed at the body's end, where PyTorch also ends the
  /// capture for this ledger. If this throws, the block must not be freed.
  bool before_free(void* pointer) {
    if (!has_blocks_) return false;
    const std::lock_guard lock{mutex_};
    const auto block = born_in_.extract(pointer);
    has_blocks_ = !born_in_.empty();
    if (block.empty() || (capturing_ && block.mapped() == captures_)) return false;

    std::list<kept_block> kept(1);
    for (const auto& [id, later] : groups_) {
      if (later.last_capture > block.mapped()) kept.front().users.push_back(id);
    }
    kept.front().loan = pool_.lend(pointer, 1);
    kept_.splice(kept_.end(), kept);
    return true;
  }

  /// Gives the pool the blocks whose graphs are all gone, and says whether there were any. Their last
  /// launches may still run, on any stream, so that waits for the device.
  bool reclaim() {
    std::list<kept_block> unused;
    {
      const std::lock_guard lock{mutex_};
      const auto exists = [&](graph_group id) { return groups_.count(id) != 0; };
      for (auto next = kept_.begin(); next != kept_.end();) {
        const auto block = next++;
        if (std::none_of(block->users.begin(), block->users.end(), exists)) {
          unused.splice(unused.end(), kept_, block);
        }
      }
    }
    if (unused.empty()) return false;
    try {
      pool_.wait_for_device();
    } catch (...) {
      const std::lock_guard lock{mutex_};
      kept_.splice(kept_.end(), unused);
      throw;
    }
    for (const kept_block& block : unused) pool_.end_loan(block.loan);
    return true;
  }

 private:
  struct group {
    std::size_t graphs = 0;
    std::uint64_t last_capture = 0;
  };

  struct kept_block {
    detail::loan loan{};
    std::vector<graph_group> users;
  };

  pool_access pool_;
  std::optional<detail::announced_capture> announced_;  ///< Only the capturing thread changes it.
  std::atomic<bool> capturing_{false};
  std::atomic<bool> has_blocks_{false};  ///< Spares a program without graphs the mutex.
  std::mutex mutex_;
  std::uint64_t captures_ = 0;
  graph_group open_group_{};
  std::map<graph_group, group> groups_;
  std::unordered_map<void*, std::uint64_t> born_in_;  ///< The live blocks from captures.
  std::list<kept_block> kept_;
};

}  // namespace cupool::python
