// The time that a pool may spend on saving memory. It earns a fixed part of all the time that passes.
#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

#include "../../driver/load.hpp"
#include "../tuning.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class time_credit {
 public:
  using duration = std::chrono::nanoseconds;

  /// It can save up `most`, and owe as much.
  time_credit(duration initial, duration most) noexcept : most_{most}, balance_{initial} {}

  /// Negative for a debt.
  [[nodiscard]] duration balance() noexcept {
    const duration now = read_clock();
    add((now - std::exchange(last_reading_, now)) / time_per_credit);
    return balance_;
  }

  void add(duration earned) noexcept { balance_ = std::clamp(balance_ + earned, -most_, most_); }
  void spend(duration cost) noexcept { add(-cost); }

 private:
  const duration most_;
  duration balance_;
  duration last_reading_ = read_clock();
};

}  // namespace detail
CUPOOL_END_NAMESPACE
