// A block as a Python object. A buffer and each of its views hold a reference, and the last one frees it.
#pragma once

#include <deque>
#include <src/driver/capture_gate.hpp>

#include "../buffers/block.hpp"
#include "captures.hpp"

namespace cupool::python {

/// A stream, and the object that keeps it alive. The cycle collector cannot see that reference, and so cannot
/// end the stream first. Work outside the GIL uses a copy.
struct kept_order {
  work_order streams;
  nb::object keeper;
};

/// Every method needs the GIL.
class bound_block {
 public:
  bound_block(block memory, const placed_stream& stream, nb::object keeper, nb::object pool = {})
      : state_{new state{std::move(pool), std::move(memory), {work_order{stream}, std::move(keeper)}}} {}
  bound_block(bound_block&&) = default;

  ~bound_block() {
    if (!state_) return;
    const nb::error_scope unwinding;
    try_release(*state_) ? release_postponed() : postponed().push_back(std::move(state_));
  }

  /// Frees the blocks that had to wait for the end of a capture.
  static void release_postponed() {
    while (!postponed().empty()) {
      std::unique_ptr<state> next = std::move(postponed().front());
      postponed().pop_front();
      if (!try_release(*next)) return postponed().push_back(std::move(next));
    }
  }

  [[nodiscard]] const block& memory() const noexcept { return state_->memory; }
  [[nodiscard]] const placed_stream& stream() const noexcept { return state_->order.streams.own; }

  /// A default stream is that of the GPU which has the memory, and for host memory the current one's.
  [[nodiscard]] placed_stream place(CUstream handle) const {
    return place(handle, memory().kind, memory().device);
  }
  static placed_stream place(CUstream handle, memory_kind kind, int device) {
    detail::require_driver_usable();
    const bool follows_thread = kind != memory_kind::device && detail::current_context().handle != nullptr;
    return {handle, follows_thread ? detail::current_device() : device};
  }

  /// The work on `user` may go on for as long as the block lives.
  void admit_all_beside(const placed_stream& user, heeded_by waiters = heeded_by::everyone) {
    state_->order.streams.admit_all_beside(user, waiters);
  }

  void use_on(const placed_stream& user) {
    if (user.is(stream())) {
      state_->viewed_on_own_stream = true;
      return;
    }
    make_wait(user);
    admit_all_beside(user);
  }

  void move_to(const placed_stream& next, nb::object keeper) {
    if (!next.is(stream())) {
      make_wait(next);
      if (state_->viewed_on_own_stream) admit_all_beside(stream());  // Those views stay there.
    }
    state_->order.streams.move_to(next);
    state_->order.keeper = std::move(keeper);
  }

  /// Calls `work`, outside the GIL, with a stream that is behind all work on the block.
  template <class Work>
  auto after_all_work(const char* action, Work work) const {
    detail::require_driver_usable();
    const kept_order now = state_->order;
    if (would_break_capture(now.streams, heeded_by::everyone))
      detail::refuse(action, "a stream is being captured into a graph");
    return without_gil([&] { return work(now.streams.latest(heeded_by::everyone)); });
  }

 private:
  struct state {
    nb::object pool;
    block memory;
    kept_order order;
    bool viewed_on_own_stream = false;
  };

  static std::deque<std::unique_ptr<state>>& postponed() {
    static auto* const blocks = new std::deque<std::unique_ptr<state>>;
    return *blocks;
  }

  void make_wait(const placed_stream& later) const {
    const kept_order now = state_->order;
    without_gil([&] { order(now.streams.own, later); });
  }

  static bool try_release(state& ended) noexcept try {
    if (!detail::driver_usable() || is_finalizing()) {
      detail::note_late_free(ended.memory.data);
      return !detail::driver_usable();
    }
    if (const pool_access* const pool = ended.memory.pool()) pool->note_free(ended.memory.data);
    const work_order& streams = ended.order.streams;
    block& memory = ended.memory;
    const bool others = streams.has_other_users(heeded_by::reuse);
    if ((others || memory.peer() != nullptr) && !may_release_now(ended)) return false;
    if (!others) return memory.release(streams.own, without_gil), true;
    return without_gil([&] {
      const detail::between_captures pass;
      if (pass) memory.release_after_all(streams);
      return static_cast<bool>(pass);
    });
  } catch (const std::exception&) {
    return false;
  }

  /// Memory that is freed on a capturing stream stays the graph's.
  static bool may_release_now(state& ended) {
    const work_order& streams = ended.order.streams;
    if (!is_in_capture(streams.own)) return !would_break_capture(streams, heeded_by::reuse);
    const placed_stream::scope own{streams.own};
    if (!detail::identify(own.get()).capturing()) return false;
    if (const pool_access* const pool = ended.memory.pool()) {
      without_gil([&] { pool->record_use(ended.memory.data, own.get()); });
    } else if (ended.memory.peer() != nullptr) {
      ended.memory.release(streams.own, without_gil);
    }
    return false;
  }

  std::unique_ptr<state> state_;
};

}  // namespace cupool::python
