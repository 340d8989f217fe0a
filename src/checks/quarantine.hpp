// Which freed blocks wait, and which must leave. It calls no CUDA.
#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <vector>

#include "checked_block.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

using block_list = std::vector<block_ptr>;

/// For one size of block. Each stream has a *lane*, whose own calls keep it to its share, because only they
/// can check a block and give it back in that stream's order. The oldest blocks of any lane leave once all
/// lanes together are over the budget. The newest block stays whatever its size.
class quarantine {
 public:
  explicit quarantine(std::size_t budget) noexcept : budget_{budget} {}

  /// Needs no lock.
  [[nodiscard]] bool has_unpoisoned() const noexcept {
    return unpoisoned_.load(std::memory_order_relaxed) != 0;
  }

  void add(const block_ptr& block) {
    if (!block->is_poisoned) ++unpoisoned_;
    lane& to = lanes_[block->lane];
    (block->is_poisoned ? to.poisoned : to.unpoisoned).push_back({++added_, block});
    to.bytes += weight_of(*block);
    bytes_ += weight_of(*block);
    lane_by_age_.emplace(added_, block->lane);
    newest_weight_ = weight_of(*block);
  }

  /// Those of a lane that have no poison yet, and that `is_due` accepts.
  template <class IsDue>
  block_list take_unpoisoned(unsigned long long id, IsDue is_due) {
    block_list taken;
    const auto found = lanes_.find(id);
    if (found == lanes_.end()) return taken;
    std::deque<entry>& waiting = found->second.unpoisoned;
    taken.reserve(waiting.size());
    const auto take = [&](const entry& one) {
      return is_due(*one.block) && (taken.push_back(count_out(found->second, one)), true);
    };
    waiting.erase(std::remove_if(waiting.begin(), waiting.end(), take), waiting.end());
    if (found->second.bytes == 0) lanes_.erase(found);
    return taken;
  }

  /// What must leave a lane that is about to get `incoming`, whose oldest blocks may be among that.
  block_list make_room(unsigned long long id, block_list& incoming) {
    block_list leaving;
    if (incoming.empty()) return leaving;
    // The shares take half of the budget, and leave the rest to the newest blocks and to idle streams.
    const std::size_t share = budget_ / 2 / std::clamp<std::size_t>(lanes_.size(), 2, 16);
    std::size_t added = 0;
    for (const block_ptr& block : incoming) added += block != incoming.back() ? weight_of(*block) : 0;
    for (auto own = lanes_.find(id); own != lanes_.end() && own->second.bytes + added > share;
         own = lanes_.find(id))
      take_oldest(own, leaving);
    auto kept = incoming.begin();
    for (; added > share; ++kept) {
      leaving.push_back(*kept);
      added -= weight_of(**kept);
    }
    incoming.erase(incoming.begin(), kept);
    return leaving;
  }

  /// What is over the budget.
  void take_excess(block_list& leaving) {
    while (lane_by_age_.size() > 1 && saturating_minus(bytes_, newest_weight_) > budget_)
      take_oldest(lanes_.find(lane_by_age_.begin()->second), leaving);
  }

  void take_all(block_list& leaving) {
    while (!lanes_.empty()) take_oldest(lanes_.begin(), leaving);
  }

 private:
  struct entry {
    std::uint64_t age;
    block_ptr block;
  };
  struct lane {
    std::deque<entry> poisoned, unpoisoned;  ///< Oldest first.
    std::size_t bytes = 0;
  };
  using lane_map = std::map<unsigned long long, lane>;

  /// The least bounds the number of records.
  static std::size_t weight_of(const checked_block& block) noexcept {
    return std::max(block.outer_bytes(), 32 * kibibyte);
  }

  const block_ptr& count_out(lane& from, const entry& one) noexcept {
    if (!one.block->is_poisoned) --unpoisoned_;
    from.bytes -= weight_of(*one.block);
    bytes_ -= weight_of(*one.block);
    lane_by_age_.erase(one.age);
    return one.block;
  }

  void take_oldest(lane_map::iterator found, block_list& leaving) {
    lane& from = found->second;
    const bool is_poisoned =
        from.unpoisoned.empty() ||
        (!from.poisoned.empty() && from.poisoned.front().age < from.unpoisoned.front().age);
    std::deque<entry>& queue = is_poisoned ? from.poisoned : from.unpoisoned;
    leaving.push_back(queue.front().block);
    count_out(from, queue.front());
    queue.pop_front();
    if (from.bytes == 0) lanes_.erase(found);
  }

  const std::size_t budget_;
  std::size_t bytes_ = 0, newest_weight_ = 0;
  std::uint64_t added_ = 0;
  lane_map lanes_;  ///< None is empty.
  std::map<std::uint64_t, unsigned long long> lane_by_age_;
  alignas(64) std::atomic<std::size_t> unpoisoned_{0};
};

}  // namespace detail
CUPOOL_END_NAMESPACE
