// One checker's launches on all streams, in one life of its GPU's primary context.
#pragma once

#include <unordered_map>

#include "stream_log.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Sweeps that may run side by side.
class sweep_plan {
 public:
  sweep_plan() { sweeps_.reserve(most_sweeps); }

  void fill(const sweep& what) { sweeps_.push_back({what, nullptr}); }
  /// That also restores the pattern, so each bad write is found once.
  void verify(const sweep& what, const block_ptr& block) { sweeps_.push_back({what, block}); }

  [[nodiscard]] const std::vector<planned_sweep>& sweeps() const noexcept { return sweeps_; }

 private:
  std::vector<planned_sweep> sweeps_;
};

/// Thread-safe.
class launch_log {
 public:
  explicit launch_log(std::shared_ptr<device_kit> kit) CUPOOL_UNLOCKED : kit_{std::move(kit)},
                                                                         alarm_slot_{kit_->take_slot()} {
    alarm() = 0;
  }
  launch_log(const launch_log&) = delete;
  launch_log& operator=(const launch_log&) = delete;
  ~launch_log() { kit_->put_back(alarm_slot_); }

  [[nodiscard]] device_kit& kit() const noexcept { return *kit_; }

  /// Whether it has lately launched there. Ids never repeat, so the stream is then one of its context's.
  [[nodiscard]] bool knows(unsigned long long stream_id) const noexcept {
    return recent_ids_[stream_id % recent_ids_.size()].load(std::memory_order_relaxed) == stream_id + 1;
  }

  /// The mark lies behind the plan and all earlier work of the stream.
  launch_mark run(eager_stream on, const sweep_plan& plan) CUPOOL_UNLOCKED {
    const bool has_context = is_current_context(kit_->context.handle) || current_context().handle != nullptr;
    const context_guard guard{has_context ? nullptr : kit_->context.handle};
    if (!knows(on.id)) recent_ids_[on.id % recent_ids_.size()].store(on.id + 1, std::memory_order_relaxed);
    try {
      return {on.id, open(on.id)->launch_all(on.handle, plan.sweeps())};
    } catch (...) {
      const relaxed_capture relaxed;
      if (on.id == kit_->service().id) try_synchronize(on.handle);  // Nobody will wait for the rest.
      throw;
    }
  }

  [[nodiscard]] bool has_ended(const launch_mark& mark) {
    const std::shared_ptr<stream_log> stream = find(mark.stream_id);
    return !stream || stream->has_ended(mark.number);
  }

  /// What shows a kernel that the launch has begun, and so that its stream's earlier work has ended.
  [[nodiscard]] milestone start_of(const launch_mark& mark) {
    const std::optional<launch_slot> slot = slot_of(mark);
    return slot ? milestone{slot->started, mark.number} : milestone{};
  }

  void put_behind(CUstream follower, const launch_mark& mark) CUPOOL_UNLOCKED {
    if (const std::optional<launch_slot> slot = slot_of(mark)) make_wait(follower, slot->event);
  }

  /// For a launch on the service stream.
  void await(const launch_mark& mark) CUPOOL_UNLOCKED {
    const relaxed_capture relaxed;
    if (!try_synchronize(kit_->service().handle)) detail::synchronize(kit_->service().handle);
    if (const std::shared_ptr<stream_log> stream = find(mark.stream_id)) stream->note_end_of(mark.number);
  }

  /// Says whether all launches have ended. It forgets the idle streams, which may be gone.
  bool poll() {
    bool is_over = true;
    for (const std::shared_ptr<stream_log>& stream : all_streams()) is_over = stream->poll() && is_over;
    const mutex_lock lock{mutex_};
    for (auto next = streams_.begin(); next != streams_.end();)
      next =
          next->second.use_count() == 1 && next->second->is_idle() ? streams_.erase(next) : std::next(next);
    streams_at_next_poll_ = 2 * streams_.size() + 16;
    return is_over;
  }

  /// As a rule, it makes no driver call.
  std::vector<finding> take_findings() {
    if (alarm().load(std::memory_order_relaxed) != 0 && alarm().exchange(0) != 0) {
      for (const std::shared_ptr<stream_log>& stream : all_streams()) {
        if (stream->has_early_findings() && !stream->poll() && stream->has_early_findings()) alarm() = 1;
      }
    }
    return findings_.empty() ? std::vector<finding>{} : findings_.take();
  }

  /// See `stream_log::salvage`.
  void salvage() {
    for (const std::shared_ptr<stream_log>& stream : all_streams()) stream->salvage();
  }

 private:
  [[nodiscard]] shared_word& alarm() const noexcept { return alarm_slot_.results->front(); }

  std::shared_ptr<stream_log> find(unsigned long long stream_id) {
    const mutex_lock lock{mutex_};
    const auto found = streams_.find(stream_id);
    return found != streams_.end() ? found->second : nullptr;
  }

  std::optional<launch_slot> slot_of(const launch_mark& mark) {
    const std::shared_ptr<stream_log> stream = find(mark.stream_id);
    return stream ? stream->slot_of(mark.number) : std::nullopt;
  }

  std::shared_ptr<stream_log> open(unsigned long long stream_id) {
    if (std::shared_ptr<stream_log> known = find(stream_id)) return known;
    auto made = std::make_shared<stream_log>(*kit_, alarm(), findings_);
    mutex_lock lock{mutex_};
    made = streams_.try_emplace(stream_id, made).first->second;
    const bool is_due = streams_.size() >= streams_at_next_poll_;
    lock.unlock();
    if (is_due) poll();
    return made;
  }

  std::vector<std::shared_ptr<stream_log>> all_streams() {
    std::vector<std::shared_ptr<stream_log>> all;
    const mutex_lock lock{mutex_};
    all.reserve(streams_.size());
    for (const auto& [id, stream] : streams_) all.push_back(stream);
    return all;
  }

  const std::shared_ptr<device_kit> kit_;
  const launch_slot alarm_slot_;
  std::array<std::atomic<unsigned long long>, 61>
      recent_ids_{};  ///< Each is one too high, so that zero is none.
  finding_list findings_;
  alignas(64) mutex mutex_;
  std::unordered_map<unsigned long long, std::shared_ptr<stream_log>> streams_ CUPOOL_GUARDED_BY(mutex_);
  std::size_t streams_at_next_poll_ CUPOOL_GUARDED_BY(mutex_) = 16;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
