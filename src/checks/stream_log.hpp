// One checker's launches on one stream, from their queueing until their results are read.
#pragma once

#include <deque>

#include "checked_block.hpp"
#include "device_kit.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

struct planned_sweep {
  sweep what;
  block_ptr verified;  ///< Null for a fill.
};

/// Thread-safe.
class finding_list {
 public:
  [[nodiscard]] bool empty() const noexcept { return !has_any_.load(std::memory_order_relaxed); }

  void add(finding found) {
    const mutex_lock lock{mutex_};
    all_.push_back(std::move(found));
    has_any_ = true;
  }

  std::vector<finding> take() {
    const mutex_lock lock{mutex_};
    has_any_ = false;
    return std::exchange(all_, {});
  }

 private:
  std::atomic<bool> has_any_{false};
  mutex mutex_;
  std::vector<finding> all_ CUPOOL_GUARDED_BY(mutex_);
};

/// Thread-safe. A launch is *retired* once it is known to have ended, and its results are read then.
class stream_log {
 public:
  stream_log(device_kit& kit, shared_word& alarm, finding_list& findings) noexcept
      : kit_{kit}, alarm_{alarm}, findings_{findings} {}
  stream_log(const stream_log&) = delete;
  stream_log& operator=(const stream_log&) = delete;
  ~stream_log() {
    for (const launch_slot slot : spare_) kit_.put_back(slot);
  }

  /// Gives the number of a launch that lies behind the sweeps, and behind all earlier work of the stream. A
  /// backlog there holds up only the other callers of this.
  std::uint64_t launch_all(CUstream stream, const std::vector<planned_sweep>& sweeps) CUPOOL_UNLOCKED {
    const mutex_lock in_order{launching_};
    std::size_t first = 0;
    for (; sweeps.size() - first > most_sweeps; first += most_sweeps)
      queue(stream, &sweeps[first], most_sweeps);
    return queue(stream, sweeps.data() + first, sweeps.size() - first);
  }

  [[nodiscard]] bool has_ended(std::uint64_t number) {
    const mutex_lock lock{mutex_};
    const launch* const found = find(number);
    return found == nullptr || try_to_retire_through(*found);
  }

  /// Empty if it was retired.
  [[nodiscard]] std::optional<launch_slot> slot_of(std::uint64_t number) {
    const mutex_lock lock{mutex_};
    const launch* const found = find(number);
    return found != nullptr ? std::optional{found->slot} : std::nullopt;
  }

  void note_end_of(std::uint64_t number) {
    const mutex_lock lock{mutex_};
    retire_through(number);
  }

  /// Says whether all its launches have ended.
  bool poll() {
    const mutex_lock lock{mutex_};
    for (std::size_t ahead = pending_.size(); ahead != 0; ahead = std::min(ahead / 2, pending_.size()))
      try_to_retire_through(pending_[ahead - 1]);
    return pending_.empty();
  }

  [[nodiscard]] bool is_idle() {
    const mutex_lock lock{mutex_};
    return pending_.empty();
  }

  /// Whether a launch that is not retired has found anything.
  [[nodiscard]] bool has_early_findings() {
    const mutex_lock lock{mutex_};
    return std::any_of(pending_.begin(), pending_.end(), [](const launch& one) {
      const auto first = one.slot.results->begin();
      return std::any_of(first, first + one.count, [](const shared_word& word) { return word != clean; });
    });
  }

  /// Reads those now, for launches that may never be seen to end.
  void salvage() {
    const mutex_lock lock{mutex_};
    for (const launch& one : pending_) read(one);
  }

 private:
  struct launch {
    std::uint64_t number;
    launch_slot slot;
    std::size_t count;
    std::array<block_ptr, most_sweeps> verified;  ///< For the first `count` words of its results.
  };

  static constexpr std::uint64_t clean = UINT64_MAX;
  /// A question to the driver costs half a launch.
  static constexpr std::size_t launches_per_query = 32;

  launch_slot take_slot() CUPOOL_UNLOCKED {
    mutex_lock lock{mutex_};
    if (++launches_ % launches_per_query == 0) {
      // The newest ones have seldom ended.
      for (bool has_more = true; has_more && pending_.size() >= 2 * launches_per_query;)
        has_more = try_to_retire_through(pending_[std::max(launches_per_query, pending_.size() / 4)]);
    }
    if (spare_.empty()) return lock.unlock(), kit_.take_slot();
    const launch_slot slot = spare_.back();
    spare_.pop_back();
    return slot;
  }

  std::uint64_t queue(CUstream stream, const planned_sweep* sweeps, std::size_t count) CUPOOL_UNLOCKED {
    launch made{0, take_slot(), 0, {}};
    made.number = kit_.next_number();  // After the slot, whose word must never go down.
    sweep_order order{{made.slot.started, made.number}, &alarm_, {}};
    for (std::size_t i = 0; i < count; ++i) {
      order.sweeps[i] = sweeps[i].what;
      if (!sweeps[i].verified) continue;
      (order.sweeps[i].first_bad = &(*made.slot.results)[made.count])
          ->store(clean, std::memory_order_release);
      made.verified[made.count++] = sweeps[i].verified;
    }
    try {
      if (count != 0) kit_.kernel.launch(stream, order, count);
    } catch (...) {
      kit_.put_back(made.slot);
      throw;
    }
    // If this fails twice the slot is lost, since its kernel may still run.
    if (!try_record_event(made.slot.event, stream)) record_event(made.slot.event, stream);
    const mutex_lock lock{mutex_};
    return pending_.emplace_back(std::move(made)).number;
  }

  const launch* find(std::uint64_t number) const CUPOOL_REQUIRES(mutex_) {
    const auto found = std::partition_point(pending_.begin(), pending_.end(),
                                            [&](const launch& one) { return one.number < number; });
    return found != pending_.end() && found->number == number ? &*found : nullptr;
  }

  void read(const launch& one) {
    for (std::size_t i = 0; i < one.count; ++i) {
      shared_word& first_bad = (*one.slot.results)[i];
      if (first_bad == clean) continue;
      findings_.add({one.verified[i], first_bad});
      first_bad = clean;
    }
  }

  void retire_through(std::uint64_t number) CUPOOL_REQUIRES(mutex_) {
    for (; !pending_.empty() && pending_.front().number <= number; pending_.pop_front()) {
      read(pending_.front());
      const launch_slot slot = pending_.front().slot;
      spare_.size() < 2 * launches_per_query ? spare_.push_back(slot) : kit_.put_back(slot);
    }
  }

  bool try_to_retire_through(const launch& last) CUPOOL_REQUIRES(mutex_) {
    const relaxed_capture relaxed;
    const bool has_ended = query_event(last.slot.event) == CUDA_SUCCESS;
    if (has_ended) retire_through(last.number);
    return has_ended;
  }

  device_kit& kit_;
  shared_word& alarm_;
  finding_list& findings_;
  mutex launching_;  ///< Keeps `pending_` in the stream's order.
  mutex mutex_;
  std::deque<launch> pending_ CUPOOL_GUARDED_BY(mutex_);
  std::vector<launch_slot> spare_ CUPOOL_GUARDED_BY(mutex_);
  std::size_t launches_ CUPOOL_GUARDED_BY(mutex_) = 0;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
