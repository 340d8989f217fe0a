// What each heap has of the memory that is not live, and which heaps have most.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cupool/detail/base/list.hpp>
#include <utility>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// A heap's entry. It is as old as the last time that the heap was locked under the pool's mutex. Hits may
/// have freed more since: on a stream, only within the allowance, which both figures include.
struct account {
  std::size_t claim = 0;    ///< Its idle segments, or its allowance if that is more.
  std::size_t unused = 0;   ///< The same, with the gaps in its other segments.
  std::size_t in_lane = 0;  ///< In place of those two, while it is a lane.
  list_link<account> with_free_runs;
  list_link<account> in_rank;
  list_link<account> in_turn;
};

/// Needs the pool's mutex.
class ledger {
 public:
  /// A few accounts, none of them twice.
  class selection {
   public:
    static constexpr std::size_t most = 8;

    [[nodiscard]] account* const* begin() const noexcept { return items_.data(); }
    [[nodiscard]] account* const* end() const noexcept { return items_.data() + size_; }
    [[nodiscard]] std::size_t size() const noexcept { return size_; }

    void add(account& item) noexcept {
      if (std::find(begin(), end(), &item) == end()) items_[size_++] = &item;
    }

   private:
    std::array<account*, most> items_{};
    std::size_t size_ = 0;
  };

  /// The blocks that were freed on another stream than their heap's, and wait for it.
  std::size_t held_bytes = 0;
  /// The free memory of the lanes, which their graphs use.
  std::size_t lane_bytes = 0;

  /// The accounts whose heaps have free memory in runs, apart from the commons.
  list<account, &account::with_free_runs> with_free_runs;

  /// The batches that are not empty, and their weights.
  std::size_t batches = 0;
  std::size_t batched_bytes = 0;

  [[nodiscard]] std::size_t claims() const noexcept { return claims_; }
  [[nodiscard]] std::size_t unused() const noexcept { return unused_; }

  void enter(account& item, std::size_t claim, std::size_t unused) noexcept {
    claims_ += claim - std::exchange(item.claim, claim);
    if (unused == item.unused) return;
    const std::size_t before = std::exchange(item.unused, unused);
    unused_ += unused - before;
    if (rank_of(before) != rank_of(unused)) move(item, rank_of(before), rank_of(unused));
  }

  /// Half of them are those with the most unused memory. The others take turns, so that a few heaps whose
  /// memory is out of reach cannot hide the rest.
  selection select() noexcept {
    selection chosen;
    for (std::uint64_t ranks = filled_ranks_; ranks != 0; ranks ^= std::uint64_t{1} << (rank_of(ranks) - 1))
      take_turns(ranks_[rank_of(ranks) - 1], selection::most / 2 - chosen.size(), chosen);
    if (all_.size() > chosen.size()) take_turns(all_, selection::most - chosen.size(), chosen);
    return chosen;
  }

 private:
  /// The number of its binary digits.
  static unsigned rank_of(std::uint64_t value) noexcept {
    return value == 0 ? 0 : static_cast<unsigned>(64 - __builtin_clzll(value));
  }

  template <class List>
  static void take_turns(List& from, std::size_t most, selection& chosen) noexcept {
    for (std::size_t left = std::min(most, from.size()); left > 0; --left) {
      chosen.add(from.front());
      from.push_back(from.front());
    }
  }

  void move(account& item, unsigned from, unsigned to) noexcept {
    if (from != 0) {
      ranks_[from - 1].remove(item);
      if (ranks_[from - 1].empty()) filled_ranks_ ^= std::uint64_t{1} << (from - 1);
    } else {
      all_.push_back(item);
    }
    if (to == 0) return all_.remove(item);
    ranks_[to - 1].push_back(item);
    filled_ranks_ |= std::uint64_t{1} << (to - 1);
  }

  std::size_t claims_ = 0;
  std::size_t unused_ = 0;
  std::uint64_t filled_ranks_ = 0;
  list<account, &account::in_turn> all_;  ///< Those that have any unused memory.
  std::array<list<account, &account::in_rank>, 64> ranks_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
