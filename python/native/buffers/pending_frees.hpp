// Keeps a CPU that runs ahead of the GPU from piling up freed buffers which no stream can reuse yet.
#pragma once

#include <deque>
#include <map>
#include <thread>

#include "../frameworks/blocking.hpp"
#include "work_order.hpp"

namespace cupool::python {

/// Thread-safe. No stream is made to wait, and the CPU only for a bounded time, so it cannot cause a
/// deadlock.
class pending_frees {
 public:
  /// The owner of all received buffers. Any other owner is a pool's id.
  static constexpr std::uint64_t peers = UINT64_MAX;

  static pending_frees& all() {
    static auto* const only = new pending_frees;
    return *only;
  }

  /// The free is queued on `stream`. Without an event, it goes uncounted.
  void add(std::uint64_t owner, std::size_t bytes, const placed_stream& stream) noexcept try {
    const entry added{event_after(stream), bytes};
    ended_entries ended;
    const std::lock_guard lock{mutex_};
    forget_ended(ended);
    backlog& kept = by_owner_[owner];
    kept.entries.push_back(added);
    kept.bytes += bytes;
  } catch (const std::exception&) {
    return;
  }

  /// Whether `await_room` would return at once.
  bool has_room(std::uint64_t owner) {
    ended_entries ended;
    const std::lock_guard lock{mutex_};
    const auto fits = [&] {
      const auto found = by_owner_.find(owner);
      return found == by_owner_.end() || found->second.bytes - found->second.entries.back().bytes <=
                                             (owner == peers ? peer_budget : pool_budget);
    };
    return fits() || (forget_ended(ended), fits());
  }

  /// Before a request that could make the memory grow. The latest free is spared, so that the GPU has work.
  void await_room(std::uint64_t owner) {
    const auto until = std::chrono::steady_clock::now() + longest_wait;
    while (!has_room(owner) && std::chrono::steady_clock::now() < until)
      std::this_thread::sleep_for(poll_interval);
  }

 private:
  /// What a pool's cache may keep idle, too.
  static constexpr std::size_t pool_budget = 64 * detail::mebibyte;
  /// Processes take turns on a GPU, so their rate depends on how many buffers are under way.
  static constexpr std::size_t peer_budget = 256 * detail::mebibyte;
  static constexpr std::chrono::seconds longest_wait{1};
  static constexpr std::chrono::microseconds poll_interval{20};

  struct entry {
    std::shared_ptr<CUevent_st> done;
    std::size_t bytes;
  };
  /// Destroying an event can block, and so happens outside the lock.
  using ended_entries = std::vector<entry>;

  struct backlog {
    std::deque<entry> entries;
    std::size_t bytes = 0;
  };

  void forget_ended(ended_entries& into) {
    const detail::relaxed_capture relaxed;
    for (auto next = by_owner_.begin(); next != by_owner_.end();) {
      auto& [entries, bytes] = next->second;
      while (!entries.empty() && detail::query_event(entries.front().done.get()) != CUDA_ERROR_NOT_READY) {
        bytes -= into.emplace_back(std::move(entries.front())).bytes;
        entries.pop_front();
      }
      next = entries.empty() ? by_owner_.erase(next) : std::next(next);
    }
  }

  std::mutex mutex_;
  std::map<std::uint64_t, backlog> by_owner_;
};

/// See blocking.hpp. A miss in `pool` first waits for room.
template <class Blocking>
auto after_room_in(const pool_access& pool, Blocking blocking) {
  return [id = pool.id(), blocking](auto&& miss) {
    return blocking([&] { return pending_frees::all().await_room(id), miss(); });
  };
}

}  // namespace cupool::python
