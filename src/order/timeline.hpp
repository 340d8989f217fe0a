// Fences: how far a stream's work has got, known without touching the stream again.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "../base/require.hpp"
#include "../base/surroundings.hpp"
#include "event_pool.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// The fences of one stream, oldest first. A later fence implies all earlier ones, so a failed record loses
/// nothing but time, and a few events are enough: beyond that, each new fence replaces the newest. Only
/// the fence behind a segment's birth stays as long as that segment.
///
/// A record can block, so a fence is promised under the pool's mutex, recorded without it, and then added.
class timeline {
 public:
  enum class purpose { progress, birth };

  /// Only at first, or after `detach`.
  void attach(event_pool& events) noexcept {
    CUPOOL_ASSERT(!pending() && !has_promises());
    events_ = &events;
  }

  [[nodiscard]] event_pool& events() const noexcept { return *events_; }
  [[nodiscard]] bool uses(const event_pool& events) const noexcept { return events_ == &events; }
  /// The work of every epoch up to this one has ended.
  [[nodiscard]] std::uint64_t completed() const noexcept { return completed_; }
  /// Epochs after this one end only with a later fence, or with a wait for the whole context.
  [[nodiscard]] std::uint64_t fenced() const noexcept { return std::max(recorded(), promised_); }
  [[nodiscard]] bool pending() const noexcept { return !fences_.empty(); }
  [[nodiscard]] bool has_promises() const noexcept { return promises_ != 0; }

  /// True now and then while all events are in use.
  [[nodiscard]] bool wants_poll() const noexcept {
    return fences_.size() >= most_fences && (beyond_most_ + 1) % fences_between_polls == 0;
  }

  void promise(std::uint64_t epoch) noexcept {
    CUPOOL_ASSERT(epoch > fenced());
    promised_ = epoch;
    ++promises_;
  }

  /// Promises no fence, but like a promise keeps the heap from being reused.
  void promise_nothing() noexcept { ++promises_; }

  /// Ends a promise. `event` is null if none was recorded.
  void add(CUevent event, std::uint64_t epoch, purpose why) noexcept {
    CUPOOL_ASSERT(has_promises());
    if (--promises_ == 0) promised_ = 0;
    // Another thread's later fence may have come first.
    if (event == nullptr || epoch <= recorded()) return events_->give(event);
    if (fences_.size() >= most_fences) {
      ++beyond_most_;
      if (newest().why == purpose::progress) drop(fences_.end() - 1);
    }
    try {
      fences_.push_back({event, epoch, why});
    } catch (const std::bad_alloc&) {
      events_->give(event);
    }
  }

  /// The event of the pending fence that was recorded as a segment came from the source in `epoch`, or null.
  [[nodiscard]] CUevent event_of_birth(std::uint64_t epoch) noexcept {
    const auto found = find_birth(epoch);
    return found != fences_.end() && events_->status() == CUDA_SUCCESS ? found->event : nullptr;
  }

  /// That segment is gone.
  void forget_birth(std::uint64_t epoch) noexcept {
    const auto found = find_birth(epoch);
    if (found == fences_.end()) return;
    found->why = purpose::progress;
    if (fences_.size() > most_fences && &*found != &newest()) drop(found);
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
    std::size_t not_done = fences_.size();
    for (std::size_t probe = not_done - 1; done < not_done; probe = (done + not_done) / 2) {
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
    for (std::size_t i = 0; i < fences_.size(); before = fences_[i++].epoch) {
      require_rule(fences_[i].event != nullptr && fences_[i].epoch > before,
                   "pending fences have events, and rise in epoch");
    }
  }

  void complete_through(std::uint64_t epoch) noexcept {
    completed_ = std::max(completed_, epoch);
    auto done = fences_.begin();
    for (; done != fences_.end() && done->epoch <= epoch; ++done) events_->give(done->event);
    fences_.erase(fences_.begin(), done);
  }

 private:
  /// More would only tell more exactly how far a stream with a long queue has got.
  static constexpr std::size_t most_fences = 16;
  /// A query costs as much as a record, so not every fence polls.
  static constexpr unsigned fences_between_polls = 16;

  struct fence {
    CUevent event;
    std::uint64_t epoch;
    purpose why;
  };
  using position = std::vector<fence>::iterator;

  position find_birth(std::uint64_t epoch) noexcept {
    const auto found =
        std::partition_point(fences_.begin(), fences_.end(), [&](const fence& f) { return f.epoch < epoch; });
    return found != fences_.end() && found->epoch == epoch && found->why == purpose::birth ? found
                                                                                           : fences_.end();
  }

  void drop(position implied) noexcept {
    events_->give(implied->event);
    fences_.erase(implied);
  }

  [[nodiscard]] const fence& newest() const noexcept { return fences_.back(); }
  [[nodiscard]] std::uint64_t recorded() const noexcept { return pending() ? newest().epoch : completed_; }

  event_pool* events_ = nullptr;
  std::uint64_t completed_ = 0;
  std::uint64_t promised_ = 0;
  unsigned promises_ = 0;
  unsigned beyond_most_ = 0;
  bool driver_listens_ = false;
  CUevent unreported_ = nullptr;
  std::vector<fence> fences_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
