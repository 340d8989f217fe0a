// What a pool keeps in each regular context that it serves: spare events, and a stream of its own.
//
// Events belong to a stream's regular context, so they outlive a green context as its work does. A busy
// stream can use one for each segment that it gets.
#pragma once

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "../driver/event.hpp"
#include "../driver/faults.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Creating or destroying an event blocks for as long as any thread waits for room in a launch queue. So
/// events are made ahead of need, and kept until the pool ends.
///
/// Construction, destruction and `make_refill` can block. The rest needs the pool's mutex.
class event_pool {
 public:
  /// Enough for as many streams with one fence pending. Making them takes about 80 microseconds.
  static constexpr std::size_t refill = 128;

  explicit event_pool(context_ref context) CUPOOL_UNLOCKED : context_{context} {
    expect_refill();
    {
      const context_scope scope{context_.handle};
      callback_stream_ = start_callback_thread();
    }
    for (CUevent event : make_refill()) give(event);
  }
  event_pool(const event_pool&) = delete;
  event_pool& operator=(const event_pool&) = delete;
  ~event_pool() {
    if (surely_alive()) {
      for (CUevent event : spare_) destroy_event(event);
    } else {
      [[maybe_unused]] CUstream gone_with_its_context = callback_stream_.release();
    }
  }

  [[nodiscard]] const context_ref& context() const noexcept { return context_; }
  /// No work of the user's is ever queued on it.
  [[nodiscard]] CUstream own_stream() const noexcept { return callback_stream_.get(); }
  [[nodiscard]] std::size_t spare() const noexcept {
    return spare_.size() - std::min(spare_.size(), lent_.size());
  }

  /// The context's. Once that is known to be destroyed, its handle is left alone.
  [[nodiscard]] CUresult status() noexcept {
    const CUresult result = destroyed_ ? CUDA_ERROR_CONTEXT_IS_DESTROYED : context_.status();
    destroyed_ = result == CUDA_ERROR_CONTEXT_IS_DESTROYED;
    return result;
  }

  /// For clean-up, which gets no later chance, and so asks twice.
  [[nodiscard]] bool surely_alive() noexcept {
    return status() == CUDA_SUCCESS || (!destroyed_ && context_.surely_alive());
  }

  /// Makes room, so that `give` never allocates.
  void expect_refill() { spare_.reserve(spare_.capacity() + refill); }

  /// Null for those that the driver refuses.
  [[nodiscard]] std::array<CUevent, refill> make_refill() const noexcept CUPOOL_UNLOCKED try {
    const context_scope scope{context_.handle};
    std::array<CUevent, refill> made{};
    for (CUevent& event : made) event = try_create_event();
    return made;
  } catch (...) {
    return {};
  }

  CUevent take() noexcept {
    CUPOOL_ASSERT(spare() != 0);
    auto chosen = spare_.end() - 1;
    while (!lent_.empty() && std::count(lent_.begin(), lent_.end(), *chosen) != 0) --chosen;
    CUevent event = std::exchange(*chosen, spare_.back());
    spare_.pop_back();
    return event;
  }

  /// Until `end_lending`, the event is not recorded again, even if its fence completes. So a stream can be
  /// made to wait for that fence with the mutex released.
  void lend(CUevent event) { lent_.push_back(event); }
  void end_lending(CUevent event) noexcept { lent_.erase(std::find(lent_.begin(), lent_.end(), event)); }

  /// Ignores null.
  void give(CUevent event) noexcept {
    if (event == nullptr) return;
    CUPOOL_ASSERT(spare_.size() < spare_.capacity());
    spare_.push_back(event);
  }

 private:
  const context_ref context_;
  bool destroyed_ = false;
  unique_stream callback_stream_;
  std::vector<CUevent> spare_;
  std::vector<CUevent> lent_;
};

struct pooled_event {
  event_pool* events = nullptr;
  CUevent event = nullptr;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
