// Fences: how far a stream's work has got, known without touching the stream again.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cupool/detail/driver/context.hpp>
#include <utility>
#include <vector>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// The spare events of one context.
class event_pool {
 public:
  explicit event_pool(context_ref context) : context_{context} { spare_.reserve(most_spare); }
  event_pool(const event_pool&) = delete;
  event_pool& operator=(const event_pool&) = delete;
  ~event_pool() {
    for (CUevent event : spare_) destroy(event);
  }

  [[nodiscard]] const context_ref& context() const noexcept { return context_; }

  /// Null if the driver makes none.
  CUevent take() noexcept {
    CUevent event = nullptr;
    if (!spare_.empty()) {
      event = spare_.back();
      spare_.pop_back();
    } else if (driver().context_push(context_.handle) == CUDA_SUCCESS) {
      const relaxed_capture relaxed;
      if (driver().event_create(&event, CU_EVENT_DISABLE_TIMING) != CUDA_SUCCESS) event = nullptr;
      CUcontext popped = nullptr;
      driver().context_pop(&popped);
    }
    return event;
  }

  void give(CUevent event) noexcept { spare_.size() < most_spare ? spare_.push_back(event) : destroy(event); }

 private:
  static constexpr std::size_t most_spare = 256;

  void destroy(CUevent event) const noexcept {
    if (context_.surely_alive()) driver().event_destroy(event);
  }

  context_ref context_;
  std::vector<CUevent> spare_;
};

/// The fences of one stream, oldest first. A later fence implies all earlier ones, so a failed record loses
/// nothing but time, and a few events are enough: when all are in use, the newest is recorded again.
class timeline {
 public:
  /// Only at first, or after `detach`.
  void attach(event_pool& events) noexcept { events_ = &events; }

  [[nodiscard]] const context_ref& context() const noexcept { return events_->context(); }
  /// The work of every epoch up to this one has ended.
  [[nodiscard]] std::uint64_t completed() const noexcept { return completed_; }
  /// Epochs after this one end only with a later fence, or with a wait for the whole context.
  [[nodiscard]] std::uint64_t fenced() const noexcept { return pending() ? newest().epoch : completed_; }
  [[nodiscard]] bool pending() const noexcept { return count_ != 0; }

  /// True now and then while all events are in use. A query costs as much as a record, so polls are batched.
  [[nodiscard]] bool wants_poll() const noexcept { return count_ == fences_.size() && reused_ % 16 == 15; }

  void record(CUstream stream, std::uint64_t epoch) noexcept {
    CUevent fresh = count_ < fences_.size() ? events_->take() : nullptr;
    if (fresh == nullptr) {
      ++reused_;
      if (pending() && driver().event_record(newest().event, stream) == CUDA_SUCCESS) {
        fences_[count_ - 1].epoch = epoch;
      }
    } else if (driver().event_record(fresh, stream) == CUDA_SUCCESS) {
      fences_[count_++] = {fresh, epoch};
    } else {
      events_->give(fresh);
    }
  }

  /// Never waits. A fence that cannot be queried counts as pending.
  CUresult poll() noexcept {
    if (!pending()) return CUDA_SUCCESS;
    if (const CUresult status = context().status()) {
      if (status != CUDA_ERROR_CONTEXT_IS_DESTROYED) return status;
      complete_through(fenced());  // The work died with its context, and so did the events.
      return CUDA_SUCCESS;
    }
    const relaxed_capture relaxed;
    std::size_t done = 0;
    std::size_t not_done = count_;
    for (std::size_t probe = count_ - 1; done < not_done; probe = (done + not_done) / 2) {
      const CUresult result = driver().event_query(fences_[probe].event);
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
    if (driver_listens_ || under_compute_sanitizer()) {
      if (passed_ != nullptr) events_->give(passed_);
      passed_ = std::exchange(fences_[done - 1].event, nullptr);
    }
    complete_through(epoch);
    if (under_compute_sanitizer()) tell_driver();
    return CUDA_SUCCESS;
  }

  /// Keeps the newest completed event for `tell_driver`.
  void driver_must_hear() noexcept { driver_listens_ = true; }

  /// Synchronises on an event that has completed. Neither a trim nor compute-sanitizer takes a query's word
  /// that work has ended. It is put off, because it also makes pools release what they hold above their
  /// thresholds.
  void tell_driver() noexcept {
    if (passed_ == nullptr) return;
    const relaxed_capture relaxed;
    if (context().surely_alive() && driver().event_synchronize(passed_) != CUDA_SUCCESS) {
      driver().event_synchronize(passed_);
    }
    events_->give(std::exchange(passed_, nullptr));
  }

  /// Gives up all events, whether or not they have completed.
  void detach() noexcept {
    tell_driver();
    complete_through(fenced());
    driver_listens_ = false;
  }

  /// Orders `stream` after every fence. False if it could not.
  bool precede(CUstream stream) const noexcept {
    return pending() && context().status() == CUDA_SUCCESS &&
           driver().stream_wait_event(stream, newest().event, 0) == CUDA_SUCCESS;
  }

  void complete_through(std::uint64_t epoch) noexcept {
    completed_ = std::max(completed_, epoch);
    std::size_t done = 0;
    for (; done < count_ && fences_[done].epoch <= epoch; ++done) {
      if (fences_[done].event != nullptr) events_->give(fences_[done].event);
    }
    if (done == 0) return;
    std::copy(fences_.begin() + done, fences_.begin() + count_, fences_.begin());
    count_ -= done;
  }

 private:
  struct fence {
    CUevent event;
    std::uint64_t epoch;
  };

  [[nodiscard]] const fence& newest() const noexcept { return fences_[count_ - 1]; }

  event_pool* events_ = nullptr;
  std::uint64_t completed_ = 0;
  std::size_t count_ = 0;
  unsigned reused_ = 0;
  bool driver_listens_ = false;
  CUevent passed_ = nullptr;
  std::array<fence, 16> fences_{};
};

}  // namespace detail
CUPOOL_END_NAMESPACE
