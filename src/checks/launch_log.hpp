// The launches of one checker, from their queueing until their results are read.
#pragma once

#include <deque>
#include <unordered_map>

#include "checked_block.hpp"
#include "device_kit.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Sweeps that may run side by side.
class sweep_plan {
 public:
  struct step {
    sweep what;
    block_ptr verified;  ///< Null for a fill.
  };

  void fill(const sweep& what) { steps_.push_back({what, nullptr}); }
  /// That also restores the pattern, so each bad write is found once.
  void verify(const sweep& what, const block_ptr& block) { steps_.push_back({what, block}); }

  [[nodiscard]] const std::vector<step>& steps() const noexcept { return steps_; }

 private:
  std::vector<step> steps_;
};

/// Thread-safe. A stream's backlog holds up only the launches on that stream.
class launch_log {
 public:
  explicit launch_log(std::shared_ptr<device_kit> kit) CUPOOL_UNLOCKED : kit_{std::move(kit)},
                                                                         alarm_slot_{kit_->take_slot()} {
    alarm() = 0;
  }
  launch_log(const launch_log&) = delete;
  launch_log& operator=(const launch_log&) = delete;
  ~launch_log() {
    if (streams_.empty()) kit_->put_back(alarm_slot_);
  }

  [[nodiscard]] device_kit& kit() const noexcept { return *kit_; }

  /// The mark lies behind the plan and all earlier work of the stream. Needs a `driver_scope`.
  launch_mark run(eager_stream on, const sweep_plan& plan) CUPOOL_UNLOCKED {
    const std::shared_ptr<stream_log> own = log_of(on.id);
    const mutex_lock launching{own->launching};
    const std::vector<sweep_plan::step>& steps = plan.steps();
    std::size_t first = 0;
    try {
      for (; steps.size() - first > most_sweeps; first += most_sweeps)
        queue(on, *own, &steps[first], most_sweeps);
      return queue(on, *own, steps.data() + first, steps.size() - first);
    } catch (...) {
      if (on.id == kit_->service().id) try_synchronize(on.handle);  // Nobody will wait for the rest.
      throw;
    }
  }

  [[nodiscard]] bool has_ended(const launch_mark& mark) {
    const mutex_lock lock{mutex_};
    const relaxed_capture relaxed;
    const launch* const found = find(mark);
    return found == nullptr || try_retire_through(*streams_.at(mark.stream_id), *found);
  }

  /// What shows a kernel that the launch has begun, and so that its stream's earlier work has ended.
  [[nodiscard]] milestone start_of(const launch_mark& mark) {
    const mutex_lock lock{mutex_};
    const launch* const found = find(mark);
    return found != nullptr ? milestone{&found->slot.results->started, mark.number} : milestone{};
  }

  void put_behind(CUstream follower, const launch_mark& mark) CUPOOL_UNLOCKED {
    if (CUevent event = event_of(mark)) make_wait(follower, event);
  }

  /// For a launch on the service stream.
  void await(const launch_mark& mark) CUPOOL_UNLOCKED {
    if (!try_synchronize(kit_->service().handle)) detail::synchronize(kit_->service().handle);
    const mutex_lock lock{mutex_};
    if (find(mark) != nullptr) retire_through(*streams_.at(mark.stream_id), mark.number);
  }

  /// Says whether all launches have ended.
  bool poll() {
    const mutex_lock lock{mutex_};
    poll_all();
    return std::all_of(streams_.begin(), streams_.end(),
                       [](auto& entry) { return entry.second->pending.empty(); });
  }

  /// As a rule, it makes no driver call.
  std::vector<finding> take_findings() {
    if (alarm() == 0 && !has_findings_) return {};
    const mutex_lock lock{mutex_};
    if (alarm().exchange(0) != 0) {
      poll_all();
      for_each_result([&](shared_word& first_bad, const block_ptr&) {
        if (first_bad != clean) alarm() = 1;
      });
    }
    has_findings_ = false;
    return std::exchange(findings_, {});
  }

  /// For launches that may never be seen to end: what they have found so far becomes a finding.
  void salvage() {
    const mutex_lock lock{mutex_};
    for_each_result([&](shared_word& first_bad, const block_ptr& block)
                        CUPOOL_REQUIRES(mutex_) { read(first_bad, block); });
  }

 private:
  struct launch {
    std::uint64_t number;
    launch_slot slot;
    std::vector<block_ptr> verified;  ///< One for each word of its results.
  };
  struct stream_log {
    mutex launching;  ///< Keeps `pending` in the stream's order.
    std::deque<launch> pending;
  };

  static constexpr std::uint64_t clean = UINT64_MAX;
  /// A question to the driver is asked for about this many launches.
  static constexpr std::size_t launches_per_query = 16;

  [[nodiscard]] shared_word& alarm() const noexcept { return alarm_slot_.results->first_bad[0]; }

  std::shared_ptr<stream_log> log_of(unsigned long long stream_id) {
    const mutex_lock lock{mutex_};
    if (--until_poll_ == 0) poll_all();
    const auto found = streams_.find(stream_id);
    return found != streams_.end()
               ? found->second
               : streams_.emplace(stream_id, std::make_shared<stream_log>()).first->second;
  }

  launch_mark queue(eager_stream on, stream_log& own, const sweep_plan::step* steps,
                    std::size_t count) CUPOOL_UNLOCKED {
    launch made{};
    made.verified.reserve(count);
    made.slot = kit_->take_slot();
    made.number = kit_->next_number();  // After the slot, whose word must never go down.
    result_row& results = *made.slot.results;
    sweep_order order{{&results.started, made.number}, &alarm(), {}};
    for (std::size_t i = 0; i < count; ++i) {
      order.sweeps[i] = steps[i].what;
      if (!steps[i].verified) continue;
      (order.sweeps[i].first_bad = &results.first_bad[made.verified.size()])
          ->store(clean, std::memory_order_release);
      made.verified.push_back(steps[i].verified);
    }
    try {
      if (count != 0) kit_->kernel.launch(on.handle, order, count);
    } catch (...) {
      kit_->put_back(made.slot);
      throw;
    }
    // If this fails twice the slot is lost, since its kernel may still run.
    if (!try_record_event(made.slot.event, on.handle)) record_event(made.slot.event, on.handle);
    const mutex_lock lock{mutex_};
    return {on.id, own.pending.emplace_back(std::move(made)).number};
  }

  /// Null if it was retired.
  const launch* find(const launch_mark& mark) const CUPOOL_REQUIRES(mutex_) {
    const auto stream = streams_.find(mark.stream_id);
    if (stream == streams_.end()) return nullptr;
    const std::deque<launch>& pending = stream->second->pending;
    const auto found = std::partition_point(pending.begin(), pending.end(),
                                            [&](const launch& one) { return one.number < mark.number; });
    return found != pending.end() && found->number == mark.number ? &*found : nullptr;
  }

  CUevent event_of(const launch_mark& mark) {
    const mutex_lock lock{mutex_};
    const launch* const found = find(mark);
    return found != nullptr ? found->slot.event : nullptr;
  }

  template <class Visit>
  void for_each_result(Visit visit) CUPOOL_REQUIRES(mutex_) {
    for (const auto& [id, stream] : streams_) {
      for (const launch& one : stream->pending) {
        for (std::size_t i = 0; i < one.verified.size(); ++i)
          visit(one.slot.results->first_bad[i], one.verified[i]);
      }
    }
  }

  void read(shared_word& first_bad, const block_ptr& block) CUPOOL_REQUIRES(mutex_) {
    if (first_bad == clean) return;
    findings_.push_back({block, first_bad});
    first_bad = clean;
    has_findings_ = true;
  }

  void retire_through(stream_log& stream, std::uint64_t number) CUPOOL_REQUIRES(mutex_) {
    for (; !stream.pending.empty() && stream.pending.front().number <= number; stream.pending.pop_front()) {
      const launch& ended = stream.pending.front();
      for (std::size_t i = 0; i < ended.verified.size(); ++i)
        read(ended.slot.results->first_bad[i], ended.verified[i]);
      kit_->put_back(ended.slot);
    }
  }

  bool try_retire_through(stream_log& stream, const launch& last) CUPOOL_REQUIRES(mutex_) {
    const bool has_ended = query_event(last.slot.event) == CUDA_SUCCESS;
    if (has_ended) retire_through(stream, last.number);
    return has_ended;
  }

  void poll_all() CUPOOL_REQUIRES(mutex_) {
    const relaxed_capture relaxed;
    for (auto next = streams_.begin(); next != streams_.end();) {
      stream_log& stream = *next->second;
      // A search for the last one that has ended.
      for (std::size_t ahead = stream.pending.size(); ahead != 0;)
        ahead = try_retire_through(stream, stream.pending[ahead - 1])
                    ? std::min(ahead / 2, stream.pending.size())
                    : ahead / 2;
      next = stream.pending.empty() && next->second.use_count() == 1 ? streams_.erase(next) : std::next(next);
    }
    until_poll_ = launches_per_query * (streams_.size() + 2);
  }

  const std::shared_ptr<device_kit> kit_;
  const launch_slot alarm_slot_;
  std::atomic<bool> has_findings_{false};
  mutex mutex_;
  std::unordered_map<unsigned long long, std::shared_ptr<stream_log>> streams_ CUPOOL_GUARDED_BY(mutex_);
  std::vector<finding> findings_ CUPOOL_GUARDED_BY(mutex_);
  std::size_t until_poll_ CUPOOL_GUARDED_BY(mutex_) = launches_per_query;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
