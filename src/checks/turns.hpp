// The threads that have freed blocks in hand, which a thread that is short of memory must wait for.
#pragma once

#include <array>
#include <atomic>

#include "../driver/load.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Thread-safe.
class turns {
  struct alignas(64) count {
    std::atomic<std::uint64_t> begun{0}, ended{0};
  };

 public:
  class turn {
   public:
    explicit turn(turns& all) noexcept : own_{all.by_seat_[own_seat()]} { ++own_.begun; }
    turn(const turn&) = delete;
    turn& operator=(const turn&) = delete;
    ~turn() { ++own_.ended; }

   private:
    count& own_;
  };

  /// For those that have begun, and for about a second at most: one may be behind a full launch queue.
  void await_others() const CUPOOL_UNLOCKED {
    constexpr int most_pauses = 10'000;
    int pauses = 0;
    for (const count& seat : by_seat_) {
      for (const std::uint64_t begun = seat.begun; seat.ended < begun && pauses < most_pauses; ++pauses)
        pause_for_gpu();
    }
  }

 private:
  std::array<count, all_seats> by_seat_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
