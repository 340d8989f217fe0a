// How far a pool on pages may grow before it moves pages instead, and how large its pages are.
#pragma once

#include <algorithm>
#include <chrono>
#include <cupool/detail/base/extent.hpp>
#include <utility>

#include "tuning.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// The largest power of two that is at most `bytes`, within the bounds on a page.
constexpr std::size_t page_size_within(std::size_t bytes) noexcept {
  std::size_t size = zone;
  while (size < largest_page && 2 * size <= bytes) size *= 2;
  return size;
}

/// A pool earns moves with time and with allocations. A program that keeps making more than that gets more
/// slack, until it needs few.
class page_policy {
 public:
  explicit page_policy(std::chrono::nanoseconds now) noexcept : birth_{now} {}

  /// The highest live bytes that were seen at a miss, if a request makes them `live_bytes` now. Hits can pass
  /// that only within the memory that is mapped.
  [[nodiscard]] std::size_t peak_with(std::size_t live_bytes) const noexcept {
    return std::max(peak_live_, live_bytes);
  }

  /// Up to this size, a pool creates pages although it has free ones.
  [[nodiscard]] std::size_t roomy_bytes(std::size_t live_bytes) const noexcept {
    const std::size_t peak = peak_with(live_bytes);
    return peak + std::max(part_of(peak, usual_slack), granted_);
  }

  /// After a miss has mapped pages. A request that fails must leave no peak. `live_bytes` includes the
  /// request.
  void observe(std::size_t live_bytes, std::uint64_t allocations, std::chrono::nanoseconds now) noexcept {
    // Moves on the way to a new peak may never recur.
    if (live_bytes > peak_live_) balance_ = std::max<std::int64_t>(balance_, 0);
    peak_live_ = std::max(peak_live_, live_bytes);
    const std::int64_t earned =
        std::max<std::int64_t>(earned_, static_cast<std::int64_t>(allocations / allocations_between_moves) +
                                            (now - birth_) / time_between_moves);
    balance_ = std::min(balance_ + earned - std::exchange(earned_, earned), most_saved_moves);
  }

  /// For the pages that one miss has moved.
  void note_moves(std::size_t pages) noexcept {
    balance_ -= static_cast<std::int64_t>(std::min(pages, most_moves_counted));
    if (-balance_ <= moves_to_double_slack) return;
    balance_ = 0;
    const std::size_t size = std::max(peak_live_, least_size_for_slack);
    granted_ = std::min(2 * std::max(granted_, part_of(size, usual_slack)), part_of(size, most_slack));
  }

  /// After a trim, the old peak says nothing about what the program needs.
  void forget_peak() noexcept { peak_live_ = granted_ = 0; }

 private:
  static std::size_t part_of(std::size_t bytes, std::size_t slack) noexcept {
    return bytes * slack / slack_scale;
  }

  const std::chrono::nanoseconds birth_;
  std::size_t peak_live_ = 0;
  std::size_t granted_ = 0;   ///< The slack in bytes, as it last doubled. A higher peak does not add to it.
  std::int64_t balance_ = 0;  ///< Moves that were earned, less those that were made.
  std::int64_t earned_ = 0;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
