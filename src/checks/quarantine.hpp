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

/// For one size of block. What it gives out is in the caller's hand. Each stream has a *lane*, whose own
/// calls keep it to its share, because only they can check a block and give it back in that stream's order.
/// The oldest blocks of any lane leave once all lanes together are over the budget. The newest block stays
/// whatever its size, until the next allocation.
///
/// A block that has left its lane and was verified can stay a little longer as a *spare*. It has the patterns
/// of a new block, so a request of just its size needs no launch.
class quarantine {
 public:
  explicit quarantine(std::size_t budget) noexcept : budget_{budget} {}

  enum class newest { stays, goes };

  // These three need no lock.
  [[nodiscard]] bool has_unpoisoned() const noexcept {
    return signs_.load(std::memory_order_relaxed) & unpoisoned_sign;
  }
  [[nodiscard]] bool has_spares() const noexcept {
    return signs_.load(std::memory_order_relaxed) & spares_sign;
  }
  [[nodiscard]] bool is_over_budget() const noexcept {
    return signs_.load(std::memory_order_relaxed) & excess_sign;
  }

  void add(const block_ptr& block) {
    lane& to = lanes_[block->lane];
    count_in(block->is_poisoned ? to.poisoned : to.unpoisoned, block);
    newest_weight_ = weight_of(*block);
  }

  /// `leaving` gets the spares that make way.
  void add_spare(const block_ptr& block, block_list& leaving) {
    // Where sizes seldom repeat, a few are kept, to notice when they begin to.
    --spare_credit_;
    const bool is_wanted = spare_credit_ >= 0 || spare_credit_ % 64 == 0;
    if (!is_wanted || weight_of(*block) > share() / 2) return leaving.push_back(block);
    lane& to = lanes_[block->lane];
    count_in(to.spares, block);
    while (to.spares.bytes > share() / 2 || to.spares.entries.size() > most_spares)
      take_first(to.spares, leaving);
  }

  /// Null if there is none.
  block_ptr take_spare(unsigned long long id, std::size_t bytes, std::size_t alignment) {
    const auto found = lanes_.find(id);
    if (found == lanes_.end()) return nullptr;
    queue& spares = found->second.spares;
    const auto fits = [&](const entry& one) {
      return one.bytes == bytes && one.block->address % alignment == 0;
    };
    const auto best = std::find_if(spares.entries.begin(), spares.entries.end(), fits);
    if (best == spares.entries.end()) return nullptr;
    spare_credit_ =
        std::min<std::int64_t>(std::max<std::int64_t>(spare_credit_, 0) + spares_per_use, most_spares);
    block_ptr taken = count_out(spares, *best);
    spares.entries.erase(best);
    erase_if_empty(found);
    return taken;
  }

  /// Those of a lane that have no poison yet, and that `is_due` accepts.
  template <class IsDue>
  block_list take_unpoisoned(unsigned long long id, IsDue is_due) {
    block_list taken;
    const auto found = lanes_.find(id);
    if (found == lanes_.end()) return taken;
    std::deque<entry>& waiting = found->second.unpoisoned.entries;
    taken.reserve(waiting.size());
    const auto take = [&](const entry& one) {
      return is_due(*one.block) && (taken.push_back(count_out(found->second.unpoisoned, one)), true);
    };
    waiting.erase(std::remove_if(waiting.begin(), waiting.end(), take), waiting.end());
    erase_if_empty(found);
    return taken;
  }

  /// What must leave a lane that is about to get `incoming`, whose oldest blocks may be among that.
  block_list make_room(unsigned long long id, block_list& incoming) {
    block_list leaving;
    if (incoming.empty()) return leaving;
    std::size_t added = 0;
    for (const block_ptr& block : incoming) added += block != incoming.back() ? weight_of(*block) : 0;
    if (const auto found = lanes_.find(id); found != lanes_.end()) {
      lane& own = found->second;
      while (own.waiting_bytes() != 0 && own.waiting_bytes() + added > share())
        take_first(older_of(own.poisoned, own.unpoisoned), leaving);
      erase_if_empty(found);
    }
    auto kept = incoming.begin();
    for (; added > share(); ++kept) {
      leaving.push_back(*kept);
      added -= weight_of(**kept);
    }
    incoming.erase(incoming.begin(), kept);
    return leaving;
  }

  /// What is over the budget.
  void take_excess(block_list& leaving, newest last) {
    const bool keeps_one = last == newest::stays;
    while (lane_by_age_.size() > (keeps_one ? 1 : 0) &&
           saturating_minus(bytes_, keeps_one ? newest_weight_ : 0) > budget_)
      take_oldest(lanes_.find(lane_by_age_.begin()->second), leaving);
  }

  void take_all(block_list& leaving) {
    while (!lanes_.empty()) take_oldest(lanes_.begin(), leaving);
  }

 private:
  struct entry {
    std::uint64_t age;
    std::size_t bytes;
    block_ptr block;
  };
  struct queue {
    bool has_spares = false;
    std::deque<entry> entries{};  ///< Oldest first.
    std::size_t bytes = 0;
  };
  struct lane {
    queue poisoned, unpoisoned, spares{/*has_spares=*/true};

    [[nodiscard]] std::size_t waiting_bytes() const noexcept { return poisoned.bytes + unpoisoned.bytes; }
  };
  using lane_map = std::map<unsigned long long, lane>;

  /// The least bounds the number of records.
  static std::size_t weight_of(const checked_block& block) noexcept {
    return std::max(block.outer_bytes(), 32 * kibibyte);
  }

  /// A search of more would take as long as a launch.
  static constexpr std::size_t most_spares = 128;
  /// A launch that is saved pays for the memory of this many.
  static constexpr std::int64_t spares_per_use = 6;
  static constexpr unsigned unpoisoned_sign = 1, spares_sign = 2, excess_sign = 4;

  /// The shares take half of the budget, and leave the rest to spares, the newest blocks and idle streams.
  [[nodiscard]] std::size_t share() const noexcept {
    return budget_ / 2 / std::clamp<std::size_t>(lanes_.size(), 2, 16);
  }

  static queue& older_of(queue& a, queue& b) noexcept {
    return b.entries.empty() || (!a.entries.empty() && a.entries.front().age < b.entries.front().age) ? a : b;
  }

  void count_in(queue& to, const block_ptr& block) {
    to.entries.push_back({++added_, block->bytes, block});
    unpoisoned_ += block->is_poisoned ? 0 : 1;
    spares_ += to.has_spares ? 1 : 0;
    to.bytes += weight_of(*block);
    bytes_ += weight_of(*block);
    lane_by_age_.emplace_hint(lane_by_age_.end(), added_, block->lane);
    block->is_in_hand = false;
    show_signs();
  }

  const block_ptr& count_out(queue& from, const entry& one) noexcept {
    unpoisoned_ -= one.block->is_poisoned ? 0 : 1;
    spares_ -= from.has_spares ? 1 : 0;
    from.bytes -= weight_of(*one.block);
    bytes_ -= weight_of(*one.block);
    lane_by_age_.erase(one.age);
    one.block->is_in_hand = true;
    show_signs();
    return one.block;
  }

  /// Other threads keep their copy of the word unless it changes.
  void show_signs() noexcept {
    const unsigned now = (unpoisoned_ != 0 ? unpoisoned_sign : 0) | (spares_ != 0 ? spares_sign : 0) |
                         (bytes_ > budget_ ? excess_sign : 0);
    if (signs_.load(std::memory_order_relaxed) != now) signs_.store(now, std::memory_order_relaxed);
  }

  void take_first(queue& from, block_list& leaving) {
    leaving.push_back(from.entries.front().block);
    count_out(from, from.entries.front());
    from.entries.pop_front();
  }

  void take_oldest(lane_map::iterator found, block_list& leaving) {
    lane& from = found->second;
    take_first(older_of(from.spares, older_of(from.poisoned, from.unpoisoned)), leaving);
    erase_if_empty(found);
  }

  void erase_if_empty(lane_map::iterator found) noexcept {
    if (found->second.waiting_bytes() + found->second.spares.bytes == 0) lanes_.erase(found);
  }

  const std::size_t budget_;
  std::size_t bytes_ = 0, newest_weight_ = 0;
  std::uint64_t added_ = 0;
  lane_map lanes_;  ///< None is empty.
  std::map<std::uint64_t, unsigned long long> lane_by_age_;
  std::size_t unpoisoned_ = 0, spares_ = 0;
  std::int64_t spare_credit_ = most_spares;
  alignas(64) std::atomic<unsigned> signs_{0};
};

}  // namespace detail
CUPOOL_END_NAMESPACE
