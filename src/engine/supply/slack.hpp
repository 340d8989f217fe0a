// The slack: how far a pool that cuts runs may grow beyond its live peak before it works to reuse what it
// has.
//
// It starts tight. Sweeps and moves are paid for with time, and the slack rises with the pool's debt.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "../core/time_credit.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class slack_policy {
 public:
  /// Up to this size, a pool grows rather than move pages. `live` includes the request.
  [[nodiscard]] std::size_t roomy_bytes(std::size_t live) noexcept {
    const std::size_t peak = peak_with(live);
    return peak + tight_slack(live) + earned(peak);
  }

  [[nodiscard]] std::size_t tight_slack(std::size_t live) const noexcept { return peak_with(live) / 100; }

  [[nodiscard]] bool is_in_debt() noexcept { return credit_.balance().count() < 0; }

  /// Whether it can pay for that many more pages, and still for the moves that may follow.
  bool buy_pages(std::size_t count) noexcept {
    if (credit_.balance() < move_cost * static_cast<std::int64_t>(count) + debt_for_usual_slack) return false;
    return spend(move_cost * count), true;
  }
  [[nodiscard]] std::size_t peak_with(std::size_t live) const noexcept { return std::max(peak_, live); }

  /// After a miss that was served. One that fails must leave no peak.
  void note_live(std::size_t live) noexcept { peak_ = std::max(peak_, live); }

  void spend(time_credit::duration cost) noexcept { credit_.spend(cost); }

  /// A miss has taken another heap's memory.
  void note_sharing() noexcept { has_shared_ = true; }

  /// For the pages that one miss moves.
  void note_moves(std::size_t pages, std::size_t request) noexcept {
    spend(move_cost * pages);
    if (is_in_debt()) note_misfit(request);
  }

  /// For a request that found no gap, at a cost that the pool cannot afford.
  void note_misfit(std::size_t request) noexcept {
    if (request > largest_page && has_shared_) thrifty_misses_left_ = thrifty_misses;
  }

  /// Says whether the pool is thrifty: streams that share large blocks have left it no gap for one.
  bool count_miss() noexcept {
    has_shared_ = false;
    thrifty_misses_left_ = saturating_minus(thrifty_misses_left_, 1);
    return thrifty_misses_left_ != 0;
  }

  /// For a while, the pool then has no slack to grow into.
  void note_full_card() noexcept { full_until_ = read_clock() + full_card_pause; }
  [[nodiscard]] bool is_card_full() const noexcept { return read_clock() < full_until_; }

  void forget_peak() noexcept {
    if (std::exchange(peak_, 0) != 0) trims_ = {trims_[1], read_clock()};
  }

  /// If so, what it maps now will soon go again.
  [[nodiscard]] bool is_trimmed_often() const noexcept {
    return trims_[0] && read_clock() - *trims_[0] < two_frequent_trims;
  }

 private:
  std::size_t earned(std::size_t peak) noexcept {
    const double debt = -std::chrono::duration<double>{credit_.balance()} / debt_for_usual_slack;
    const auto part = [](double of_one, std::size_t bytes) {
      return static_cast<std::size_t>(std::clamp(of_one, 0.0, 1.0) * static_cast<double>(bytes));
    };
    const double deep =
        -std::chrono::duration<double>{credit_.balance() + debt_for_usual_slack} / most_credit;
    return part(debt, usual_slack(peak)) + part(deep, peak / peaks_in_deep_slack);
  }

  std::size_t peak_ = 0;     ///< Of the live bytes at misses. Hits can pass it only within what the pool has.
  bool has_shared_ = false;  ///< In the present miss.
  std::uint64_t thrifty_misses_left_ = 0;
  std::array<std::optional<time_credit::duration>, 2> trims_;  ///< The times of the last two.
  time_credit::duration full_until_{0};
  time_credit credit_{first_credit, most_credit};
};

}  // namespace detail
CUPOOL_END_NAMESPACE
