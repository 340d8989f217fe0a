// Fences: how far a stream's work has got, known without touching the stream again.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cupool/detail/base/require.hpp>
#include <cupool/detail/order/event_pool.hpp>
#include <utility>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// The fences of one stream, oldest first. A later fence implies all earlier ones, so a failed record loses
/// nothing but time, and a few events are enough: beyond that, each new fence replaces the newest.
///
/// A record can block, so a fence is promised under the pool's mutex, recorded without it, and then added.
class timeline {
 public:
  /// Only at first, or after `detach`.
  void attach(event_pool& events) noexcept {
    CUPOOL_ASSERT(!pending() && !has_promises());
    events_ = &events;
  }

  [[nodiscard]] event_pool& events() const noexcept { return *events_; }
  /// The work of every epoch up to this one has ended.
  [[nodiscard]] std::uint64_t completed() const noexcept { return completed_; }
  /// Epochs after this one end only with a later fence, or with a wait for the whole context.
  [[nodiscard]] std::uint64_t fenced() const noexcept { return std::max(recorded(), promised_); }
  [[nodiscard]] bool pending() const noexcept { return count_ != 0; }
  [[nodiscard]] bool has_promises() const noexcept { return promises_ != 0; }

  /// True now and then while all events are in use.
  [[nodiscard]] bool wants_poll() const noexcept {
    return count_ == fences_.size() && (reused_ + 1) % fences_between_polls == 0;
  }

  void promise(std::uint64_t epoch) noexcept {
    CUPOOL_ASSERT(epoch > fenced());
    promised_ = epoch;
    ++promises_;
  }

  /// Ends a promise. `event` is null if it could not be recorded.
  void add(CUevent event, std::uint64_t epoch) noexcept {
    CUPOOL_ASSERT(has_promises());
    if (--promises_ == 0) promised_ = 0;
    // Another thread's later fence may have come first.
    if (event == nullptr || epoch <= recorded()) return events_->give(event);
    if (count_ == fences_.size()) {
      events_->give(fences_[--count_].event);
      ++reused_;
    }
    fences_[count_++] = {event, epoch};
  }

  /// Never waits. A fence that cannot be queried counts as pending.
  CUresult poll() noexcept {
    if (!pending()) return CUDA_SUCCESS;
    if (const CUresult status = events_->status()) {
      if (status != CUDA_ERROR_CONTEXT_IS_DESTROYED) return status;
      // The context is a regular one, so its work has ended. Its events are gone.
      complete_through(recorded());
      return CUDA_SUCCESS;
    }
    const relaxed_capture relaxed;
    std::size_t done = 0;
    std::size_t not_done = count_;
    for (std::size_t probe = count_ - 1; done < not_done; probe = (done + not_done) / 2) {
      const CUresult result = query_event(fences_[probe].event);
      if (result == CUDA_SUCCESS) {
        done = probe + 1;
      } else if (result == CUDA_ERROR_NOT_READY) {
        not_done = probe;
      } else {
        return result;
      }
    }
    if (done == 0) return CUDA_SUCCESS;
    const std::uint64_t epoch = fences_[done - 1].epoch;
    if (under_compute_sanitizer()) {
      tell_driver(fences_[done - 1].event);  // The tool must hear before another thread can get the memory.
    } else if (driver_listens_) {
      events_->give(std::exchange(unreported_, std::exchange(fences_[done - 1].event, nullptr)));
    }
    complete_through(epoch);
    return CUDA_SUCCESS;
  }

  /// Keeps the newest completed event, for `tell_driver`.
  void driver_must_hear() noexcept { driver_listens_ = true; }
  [[nodiscard]] bool has_unreported() const noexcept { return unreported_ != nullptr; }
  CUevent take_unreported() noexcept { return std::exchange(unreported_, nullptr); }

  /// Gives up all events, whether or not they have completed.
  void detach() noexcept {
    if (has_unreported()) events_->give(take_unreported());
    complete_through(recorded());
    driver_listens_ = false;
  }

  /// The event that implies every fence, or null if none is pending or it cannot be used.
  [[nodiscard]] CUevent newest_event() const noexcept {
    return pending() && events_->status() == CUDA_SUCCESS ? newest().event : nullptr;
  }

  void validate() const {
    std::uint64_t before = completed_;
    for (std::size_t i = 0; i < count_; before = fences_[i++].epoch) {
      require_rule(fences_[i].event != nullptr && fences_[i].epoch > before,
                   "pending fences have events, and rise in epoch");
    }
  }

  void complete_through(std::uint64_t epoch) noexcept {
    completed_ = std::max(completed_, epoch);
    std::size_t done = 0;
    for (; done < count_ && fences_[done].epoch <= epoch; ++done) events_->give(fences_[done].event);
    if (done == 0) return;
    std::copy(fences_.begin() + done, fences_.begin() + count_, fences_.begin());
    count_ -= done;
  }

 private:
  /// More would only tell more exactly how far a stream with a long queue has got.
  static constexpr std::size_t most_fences = 16;
  /// A query costs as much as a record, so polls are batched.
  static constexpr unsigned fences_between_polls = 16;

  struct fence {
    CUevent event;
    std::uint64_t epoch;
  };

  [[nodiscard]] const fence& newest() const noexcept { return fences_[count_ - 1]; }
  [[nodiscard]] std::uint64_t recorded() const noexcept { return pending() ? newest().epoch : completed_; }

  event_pool* events_ = nullptr;
  std::uint64_t completed_ = 0;
  std::uint64_t promised_ = 0;
  unsigned promises_ = 0;
  std::size_t count_ = 0;
  unsigned reused_ = 0;
  bool driver_listens_ = false;
  CUevent unreported_ = nullptr;
  std::array<fence, most_fences> fences_{};
};

}  // namespace detail
CUPOOL_END_NAMESPACE
