// The life of a pool's heaps: who gets one, when it fences, what it holds back, and how it ends.
#pragma once

#include <algorithm>
#include <cupool/detail/cache/stream_heap.hpp>
#include <deque>
#include <list>
#include <vector>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Needs the pool's mutex, apart from `directory` and `host`.
class heap_set {
 public:
  heap_set()
      : host_{&all_.emplace_back(depot_, heap_role::host)},
        orphans_{&all_.emplace_back(depot_, heap_role::orphans)} {}
  heap_set(const heap_set&) = delete;
  heap_set& operator=(const heap_set&) = delete;
  ~heap_set() {
    for (stream_heap& item : all_) item.fences.detach();
  }

  [[nodiscard]] const heap_directory& directory() const noexcept { return directory_; }
  [[nodiscard]] stream_heap& host() const noexcept { return *host_; }
  [[nodiscard]] stream_heap& orphans() const noexcept { return *orphans_; }
  [[nodiscard]] std::deque<stream_heap>& all() noexcept { return all_; }
  [[nodiscard]] std::size_t records() { return depot_.size(); }
  [[nodiscard]] std::list<event_pool>& contexts() noexcept { return contexts_; }

  /// The heap of an ordinary stream, or null. A new stream with an old handle is not ordered after the old
  /// stream's work, so it needs a new heap.
  stream_heap* find(const stream_identity& stream) noexcept {
    stream_heap* found = directory_.find(heap_directory::key_of(stream.handle, stream.id));
    if (found != nullptr && found->stream_id != stream.id) retire(*std::exchange(found, nullptr));
    if (found != nullptr) streams_.push_back(*found);
    return found;
  }

  /// For a stream of which `find` has just said that it has no heap.
  stream_heap& open(const stream_identity& stream, event_pool& events) {
    const context_ref context = is_default_stream(stream.handle) ? current_context() : context_ref{};
    if (streams_.size() >= most_stream_heaps) retire_least_used();
    stream_heap& item = blank(heap_role::stream, stream.handle);
    item.context_id = context.id;
    item.fences.attach(events);
    streams_.push_back(item);
    const heap_lock lock{item};
    item.key = heap_directory::key_of(stream.handle, stream.id);
    item.stream_id = stream.id;
    directory_.insert(item);
    return item;
  }

  /// For a stream that cannot be asked for its id: a heap that is either that stream's or a dead stream's,
  /// which is never fenced again. Either way, holding a block there is safe.
  stream_heap& presumably_of(CUstream stream) {
    if (!is_default_stream(stream)) {
      stream_heap* const found = directory_.find(heap_directory::key_of(stream, 0));
      return found != nullptr ? *found : orphans();
    }
    const context_ref current = current_context();
    stream_heap* newest = orphans_;
    for (stream_heap& item : streams_) {
      if (item.stream == stream && item.context_id == current.id &&
          (stream == CU_STREAM_LEGACY || item.thread == std::this_thread::get_id())) {
        newest = &item;
      }
    }
    return *newest;
  }

  stream_heap& open_lane(graph_arena& arena, CUstream stream) {
    stream_heap& lane = blank(heap_role::lane, stream);
    lane.arena = &arena;
    return lane;
  }

  void retire(stream_heap& item) noexcept {
    if (item.role == heap_role::stream) directory_.remove(item);
    streams_.remove(item);
    const heap_lock lock{item};
    item.key = 0;
    item.stream_id = stream_heap::nobody;
    item.role = heap_role::retired;
    item.arena = nullptr;
    if (item.allowance != 0) set_allowance(item, 1);  // Keeps its place among the busy until it is empty.
    activate(item);
  }

  /// Notes that `item` may have segments or holds for a miss to look at.
  void activate(stream_heap& item) noexcept {
    const bool listed = item.role == heap_role::stream || item.role == heap_role::retired;
    if (listed && !item.among_active.linked) active_.push_back(item);
  }

  /// The heaps that a miss looks at: the two that have no stream, and up to `most` others, taking turns.
  std::vector<stream_heap*> next_active(std::size_t most) {
    std::vector<stream_heap*> result{orphans_, host_};
    for (std::size_t left = std::min(most, active_.size()); left > 0; --left) {
      result.push_back(&active_.front());
      active_.push_back(active_.front());
    }
    return result;
  }

  /// Empties a retired heap as far as its fences allow, and stops looking at a heap that has nothing.
  void tidy(stream_heap& item) {
    if (item.role == heap_role::retired) {
      const heap_lock from{item};
      const heap_lock to{orphans()};
      for (segment& owned : item.segments()) {
        if (item.has_finished_with(owned)) orphans().adopt(owned);
      }
    }
    if (!item.segments().empty() || !item.holds.empty()) return;
    if (item.role == heap_role::retired) {
      if (item.last_driver_free > item.fences.completed() || item.fences.has_promises()) return;
      note_passed(item);
      item.fences.detach();
      revoke_allowance(item);
      item.role = heap_role::spare;
      spare_.push_back(item);
    }
    active_.remove(item);
  }

  /// Ends the epoch of `item`, and returns it. That comes before the record, so that a free which races with
  /// the fence is stamped with the next epoch.
  static std::uint64_t promise_fence(stream_heap& item) noexcept {
    const heap_lock lock{item};
    const std::uint64_t epoch = item.end_epoch();
    item.fence_limit = item.allowance;
    item.fences.promise(epoch);
    return epoch;
  }

  /// Null if more must be made. Before that, it takes back the events of fences that have completed.
  CUevent spare_event(event_pool& events) noexcept {
    if (events.spare() != 0) return events.take();
    // With fewer than this, the next few fences would each pay for another search.
    constexpr std::size_t enough = 8;
    for (stream_heap& item : all_) {
      if (item.fences.pending() && &item.fences.events() == &events) poll(item);
    }
    return events.spare() >= enough ? events.take() : nullptr;
  }

  /// Makes the next free on the heap's stream record a fence.
  static void request_fence(stream_heap& item) noexcept {
    const heap_lock lock{item};
    item.fence_limit = 0;
  }

  CUresult poll(stream_heap& item) noexcept {
    const CUresult result = item.fences.poll();
    end_holds(item);
    return result;
  }

  /// A completed event that the driver has yet to be told of.
  struct passed_event {
    event_pool* events;
    CUevent event;
  };

  /// Leaves the telling to `pool_lock`.
  void note_passed(stream_heap& item) {
    if (!item.fences.has_passed() || !item.fences.events().surely_alive()) return;
    passed_event& entry = passed_.emplace_back();
    entry = {&item.fences.events(), item.fences.take_passed()};
  }
  [[nodiscard]] std::vector<passed_event>& passed() noexcept { return passed_; }

  /// For epochs that are known to have ended without their fences being asked.
  void complete_through(stream_heap& item, std::uint64_t epoch) noexcept {
    item.fences.complete_through(epoch);
    end_holds(item);
  }

  /// Keeps a block from reuse until the current epoch of `on` has completed.
  void hold(stream_heap& on, block& item) {
    on.holds.push_back({on.epoch(), &item});
    ++item.holds;
    activate(on);
  }

  static void drop_hold(block& item) noexcept {
    stream_heap& owner = owner_of(*item.home);
    const heap_lock lock{owner};
    if (--item.holds == 0 && item.state == block::status::held) owner.release(item);
  }

  /// Counts a fenced free towards the right to skip fences. Memory freed without one is out of other streams'
  /// reach if the stream is then destroyed, so the right gets harder to earn the more heaps have it.
  void earn(stream_heap& item, std::size_t most) noexcept {
    if (item.allowance == 0) {
      if (++item.fenced_frees < frees_to_earn << std::min<std::size_t>(busy_heaps_ / 16, 32)) return;
      set_allowance(item, std::min(first_allowance, most));
    } else if (item.allowance <= most / 2 && allowances_ + item.allowance <= all_allowances) {
      set_allowance(item, item.allowance * 2);
    }
  }

  void revoke_allowance(stream_heap& item) noexcept {
    set_allowance(item, 0);
    item.fenced_frees = 0;
    request_fence(item);
  }

 private:
  static constexpr std::size_t most_stream_heaps = 1024;
  static constexpr std::uint64_t frees_to_earn = 64;
  static constexpr std::size_t first_allowance = 5 * mebibyte;
  static constexpr std::size_t all_allowances = 2048 * mebibyte;

  /// Nothing tells a pool that a stream is gone. If this one is not, it only gets a new heap.
  void retire_least_used() noexcept {
    for (stream_heap& item : streams_) {
      if (item.allowance == 0) return retire(item);
    }
  }

  stream_heap& blank(heap_role role, CUstream stream) {
    stream_heap& item = spare_.empty() ? all_.emplace_back(depot_, role) : spare_.front();
    spare_.remove(item);
    item.role = role;
    item.stream = stream;
    item.thread = std::this_thread::get_id();
    item.robbed = item.missed_after_robbery = false;
    return item;
  }

  static void end_holds(stream_heap& item) noexcept {
    for (; !item.holds.empty() && item.holds.front().epoch <= item.fences.completed();
         item.holds.pop_front()) {
      drop_hold(*item.holds.front().item);
    }
  }

  void set_allowance(stream_heap& item, std::size_t bytes) noexcept {
    if (item.allowance != 0) --busy_heaps_;
    if (bytes != 0) ++busy_heaps_;
    allowances_ += bytes - std::exchange(item.allowance, bytes);
  }

  record_depot depot_;
  std::list<event_pool> contexts_;
  std::deque<stream_heap> all_;
  stream_heap* host_;
  stream_heap* orphans_;
  heap_directory directory_;
  list<stream_heap, &stream_heap::among_peers> streams_;  ///< By their last slow call, oldest first.
  list<stream_heap, &stream_heap::among_peers> spare_;
  list<stream_heap, &stream_heap::among_active> active_;
  std::vector<passed_event> passed_;
  std::size_t busy_heaps_ = 0;
  std::size_t allowances_ = 0;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
