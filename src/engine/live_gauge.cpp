// Summing the seats' counts, and dividing the room below the peak.

#include <algorithm>
#include <cupool/detail/hit/live_gauge.hpp>
#include <thread>
#include <utility>

#include "tuning.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Threads that keep taking the room from each other would lose their speed. So once they have used up their
/// exact recounts, no mark is lowered, and brief peaks can pass unseen until a count passes its mark again.
void live_gauge::recount() noexcept {
  if (counting_.exchange(true, std::memory_order_acquire)) return;
  if (const unsigned riser = riser_.exchange(nobody); riser != nobody) {
    const unsigned seats = process().seats.ever_used();
    std::int64_t total = 0;
    bool involves_others = std::exchange(last_riser_, riser) != riser;
    for (unsigned seat = 0; seat < seats; ++seat) {
      const std::int64_t live = counts_[seat].live;
      total += live;
      involves_others = involves_others || (seat != riser && counts_[seat].mark != live);
    }
    if (total > peak_) peak_ = total;
    const bool exact = !involves_others || may_disturb_others();
    const std::int64_t room = peak_ - total + (exact ? 0 : total / unseen_parts_of_peak);
    for (unsigned seat = 0; seat < seats; ++seat) {
      count& one = counts_[seat];
      const std::int64_t before = one.mark, mark = one.live + (seat == riser ? room : 0);
      if (exact ? mark != before : mark > before) one.mark.store(mark, std::memory_order_relaxed);
    }
  }
  counting_.store(false, std::memory_order_release);
}

bool live_gauge::take_headroom(std::size_t bytes, std::size_t* own) noexcept {
  if (own != nullptr && *own >= bytes) return *own -= bytes, true;
  for (std::size_t left = headroom_.load(std::memory_order_relaxed); left >= bytes;) {
    const std::size_t more = own != nullptr ? (left - bytes) / parts_of_headroom : 0;
    if (!headroom_.compare_exchange_weak(left, left - bytes - more, std::memory_order_relaxed)) continue;
    if (own != nullptr) *own += more;
    return true;
  }
  return false;
}

bool live_gauge::may_disturb_others() noexcept {
  const std::chrono::steady_clock::time_point now = std::chrono::steady_clock::now();
  if (paid_until_ > now + time_between_recounts * most_saved_recounts) return false;
  paid_until_ = std::max(paid_until_, now) + time_between_recounts;
  return true;
}

std::size_t live_gauge::total() const noexcept {
  std::int64_t sum = 0;
  for (unsigned seat = process().seats.ever_used(); seat-- > 0;) sum += counts_[seat].live;
  return static_cast<std::size_t>(std::max<std::int64_t>(sum, 0));
}

void live_gauge::reset() noexcept {
  while (counting_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  std::int64_t total = 0;
  for (count& one : counts_) total += one.mark = one.live.load();
  peak_ = std::max<std::int64_t>(total, 0);
  paid_until_ = {};
  counting_.store(false, std::memory_order_release);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
