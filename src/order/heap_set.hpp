// The life of a pool's heaps: which stream gets one, and how it ends.
#pragma once

#include <algorithm>
#include <bitset>
#include <deque>
#include <list>
#include <vector>

#include "../heap/record_depot.hpp"
#include "stream_heap.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Needs the pool's mutex.
class heap_set {
 public:
  heap_set(heap_directory& directory, std::size_t most_streams)
      : directory_{directory},
        most_streams_{most_streams},
        commons_{all_.emplace_back(depot_, books_, heap_role::commons)} {}
  heap_set(const heap_set&) = delete;
  heap_set& operator=(const heap_set&) = delete;
  ~heap_set() {
    for (stream_heap& item : all_) {
      item.fences.detach();
      item.context_fences.detach();
    }
  }

  [[nodiscard]] stream_heap& commons() const noexcept { return commons_; }
  [[nodiscard]] std::deque<stream_heap>& all() noexcept CUPOOL_LOCKED { return all_; }
  [[nodiscard]] ledger& books() noexcept CUPOOL_LOCKED { return books_; }
  [[nodiscard]] std::size_t records() { return depot_.size(); }
  [[nodiscard]] std::list<event_pool>& event_pools() noexcept CUPOOL_LOCKED { return event_pools_; }
  /// The completed events that the driver has yet to be told of.
  [[nodiscard]] std::vector<pooled_event>& unreported() noexcept CUPOOL_LOCKED { return unreported_; }

  /// Those that are retired, or may have holds.
  [[nodiscard]] const auto& waiting() const noexcept CUPOOL_LOCKED { return waiting_; }

  /// The addresses of the runs that the commons has got from retired heaps, and not joined to their
  /// neighbours.
  [[nodiscard]] std::vector<std::uintptr_t>& bequests() noexcept CUPOOL_LOCKED { return bequests_; }

  /// How many threads at a time have brought streams. At least one.
  [[nodiscard]] std::size_t threads() const noexcept CUPOOL_LOCKED {
    return std::max<std::size_t>(seats_.count(), 1);
  }

  [[nodiscard]] std::uint64_t waits_for_device() const noexcept CUPOOL_LOCKED { return waits_for_device_; }
  void note_wait_for_device() noexcept CUPOOL_LOCKED { ++waits_for_device_; }

  /// Whether any heap may need context fences.
  [[nodiscard]] bool has_loose_frees() const noexcept CUPOOL_LOCKED { return has_loose_frees_; }
  void note_loose_free() noexcept CUPOOL_LOCKED { has_loose_frees_ = true; }

  /// Whether a block was freed off its stream, and could not go back at once since its birth had no fence.
  /// From then on, every new segment is fenced.
  [[nodiscard]] bool has_missed_a_birth() const noexcept CUPOOL_LOCKED { return has_missed_a_birth_; }
  void note_missed_birth() noexcept CUPOOL_LOCKED { has_missed_a_birth_ = true; }

  /// The heap for the calling thread's synchronous calls.
  stream_heap& synchronous() CUPOOL_LOCKED {
    const unsigned seat = own_seat();
    if (locked_heap* const found = directory_.synchronous(seat)) return static_cast<stream_heap&>(*found);
    synchronous_.reserve(synchronous_.size() + 1);
    stream_heap& item =
        *synchronous_.emplace_back(&all_.emplace_back(depot_, books_, heap_role::synchronous));
    directory_.set_synchronous(seat, item);
    return item;
  }

  /// A synchronous heap that no hit finds, so that its memory serves only those who ask for it.
  stream_heap& secluded() CUPOOL_LOCKED {
    if (secluded_ == nullptr) secluded_ = &all_.emplace_back(depot_, books_, heap_role::synchronous);
    return *secluded_;
  }

  /// The heap of an eager stream, or null. A new stream with an old handle is not ordered after the old
  /// stream's work, so it needs a new heap.
  stream_heap* find(const stream_identity& stream) noexcept CUPOOL_LOCKED {
    CUPOOL_ASSERT(stream.eager());
    stream_heap* found = under_key(heap_directory::key_of(stream.handle, stream.id));
    if (found != nullptr && found->id() != stream.id) retire(*std::exchange(found, nullptr));
    if (found != nullptr) streams_.push_back(*found);
    return found;
  }

  /// For a stream of which `find` has just said that it has no heap.
  stream_heap& open(const stream_identity& stream, event_pool& events) CUPOOL_LOCKED {
    const context_ref context = is_default_stream(stream.handle) ? current_context() : context_ref{};
    // Streams that only free cause no miss, which would otherwise make the retired heaps spare.
    if (spare_.empty()) catch_up(heaps_tidied_for_a_new_one);
    if (streams_.size() >= most_streams_) retire_least_used();
    stream_heap& item = blank(heap_role::stream, stream.handle);

    item.context_id = context.id;
    seats_.set(own_seat());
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
  stream_heap& presumably_of(CUstream stream) CUPOOL_LOCKED {
    if (!is_default_stream(stream)) {
      stream_heap* const found = under_key(heap_directory::key_of(stream, 0));
      return found != nullptr ? *found : commons_;
    }
    const context_ref current = current_context();
    stream_heap* newest = &commons_;
    for (stream_heap& item : streams_) {
      if (item.stream == stream && item.context_id == current.id &&
          (stream == CU_STREAM_LEGACY || item.thread == std::this_thread::get_id())) {
        newest = &item;
      }
    }
    return *newest;
  }

  /// A heap with no stream and no memory, all of whose fences are context fences. So a hold there waits for
  /// every stream. It lasts for as long as it has holds.
  stream_heap& limbo() CUPOOL_LOCKED {
    if (limbo_ == nullptr) waiting_.push_back(*(limbo_ = &blank(heap_role::retired, nullptr)));
    return *limbo_;
  }

  /// Where the heap keeps its context fences. Null if it needs none.
  [[nodiscard]] timeline* context_fences_of(stream_heap& item) const noexcept CUPOOL_LOCKED {
    return item.is_loose ? &item.context_fences : &item == limbo_ ? &item.fences : nullptr;
  }

  /// Whether a hit on the stream with that id can find the heap.
  static bool serves(const stream_heap& item, unsigned long long stream_id) noexcept CUPOOL_LOCKED {
    return item.role == heap_role::stream && item.id() == stream_id;
  }

  stream_heap& open_lane(graph_memory& graph, CUstream stream) CUPOOL_LOCKED {
    stream_heap& lane = blank(heap_role::lane, stream);
    lane.graph = &graph;
    return lane;
  }

  /// Always safe: a stream that is still in use only gets a new heap.
  void retire(stream_heap& item) noexcept CUPOOL_LOCKED {
    CUPOOL_ASSERT(item.role == heap_role::stream || item.role == heap_role::lane);
    if (item.role == heap_role::stream) directory_.remove(item);
    streams_.remove(item);
    const heap_lock lock{item};
    item.key = 0;
    item.stream_id = stream_heap::no_stream;
    item.role = heap_role::retired;
    item.graph = nullptr;
    item.next_departure = 0;
    // It counts as having one until it is empty.
    if (item.allowance != 0) set_allowance(item, std::min(item.allowance, item.blocks().kept_bytes() + 1));
    waiting_.push_back(item);
  }

  /// Synchronous frees are hits without limit, so those heaps' accounts can be far behind.
  ledger& fresh_books() noexcept CUPOOL_LOCKED {
    for (stream_heap* item : synchronous_) {
      if (!item->segments().empty()) const heap_lock updates_account{*item};
    }
    return books_;
  }

  /// A few heaps that have memory to spare.
  ledger::selection donors() noexcept CUPOOL_LOCKED { return fresh_books().select(); }

  /// Drops the holds that have ended and empties the retired heaps, in up to `most` heaps, which take turns.
  void catch_up(std::size_t most) CUPOOL_LOCKED {
    for (std::size_t left = std::min(most, waiting_.size()); left > 0; --left) {
      stream_heap& item = waiting_.front();
      waiting_.push_back(item);
      poll_fences(item);
      tidy(item);
    }
  }

  /// Keeps a block from reuse until the current epoch of `on` has completed. Until then, the ledger counts
  /// `bytes` as held.
  void hold(stream_heap& on, block& item, std::size_t bytes = 0) CUPOOL_LOCKED {
    CUPOOL_ASSERT(on.role != heap_role::spare && on.role != heap_role::lane);
    on.holds.push_back({on.epoch(), &item, bytes});
    add_hold(item);
    books_.held_bytes += bytes;
    on.freed_since_token += item.size;
    if (on.role != heap_role::commons && !on.among_waiting.linked) waiting_.push_back(on);
  }

  /// Null if more must be made. Before that, it takes back the events of fences that have completed.
  CUevent spare_event(event_pool& events) noexcept CUPOOL_LOCKED {
    if (events.spare() != 0) return events.take();
    constexpr std::size_t enough = 8;  // With fewer, the next few fences would each pay for another search.
    for (stream_heap& item : all_) {
      for (const timeline* line : {&item.fences, &item.context_fences}) {
        if (line->pending() && line->uses(events)) poll_fences(item);
      }
    }
    return events.spare() >= enough ? events.take() : nullptr;
  }

  /// Telling the driver can block, so it is left to whoever releases the mutex.
  void note_unreported(stream_heap& item) CUPOOL_LOCKED {
    if (!item.fences.has_unreported() || !item.fences.events().surely_alive()) return;
    pooled_event& entry = unreported_.emplace_back();
    entry = {&item.fences.events(), item.fences.take_unreported()};
  }

  [[nodiscard]] std::size_t heaps_with_allowance() const noexcept CUPOOL_LOCKED {
    return heaps_with_allowance_;
  }
  [[nodiscard]] std::size_t total_allowance() const noexcept CUPOOL_LOCKED { return total_allowance_; }

  /// Takes effect at the heap's next fence.
  void set_allowance(stream_heap& item, std::size_t allowance) noexcept CUPOOL_LOCKED {
    if (item.allowance != 0) --heaps_with_allowance_;
    if (allowance != 0) ++heaps_with_allowance_;
    total_allowance_ += allowance - std::exchange(item.allowance, allowance);
  }

  void revoke_allowance(stream_heap& item) noexcept CUPOOL_LOCKED {
    set_allowance(item, 0);
    item.fenced_frees = item.batch.fenced_frees = 0;
    request_fence(item);
  }

 private:
  /// More than one, so that the retired heaps get fewer even while some of them cannot be emptied yet.
  static constexpr std::size_t heaps_tidied_for_a_new_one = 8;

  /// Empties a retired heap as far as its fences allow, and stops looking at a heap that waits for nothing.
  void tidy(stream_heap& item) CUPOOL_LOCKED {
    if (item.role == heap_role::retired && item.next_departure <= item.finished_epoch())
      move_to_commons(item);
    if (!item.holds.empty()) return;
    if (item.role == heap_role::retired) {
      if (!item.segments().empty() || item.has_pending_return() || item.fences.has_promises() ||
          item.context_fences.has_promises())
        return;
      note_unreported(item);
      item.fences.detach();
      item.context_fences.detach();
      if (&item == limbo_) limbo_ = nullptr;
      if (const heap_lock lock{item}; std::exchange(item.is_loose, false))
        item.fences.complete_through(item.context_fences.completed());
      revoke_allowance(item);
      item.role = heap_role::spare;
      spare_.push_back(item);
    }
    waiting_.remove(item);
  }

  stream_heap* under_key(std::uintptr_t key) const noexcept {
    return static_cast<stream_heap*>(directory_.find(key));
  }

  /// Nothing tells a pool that a stream is gone.
  void retire_least_used() noexcept CUPOOL_LOCKED {
    for (stream_heap& item : streams_) {
      if (item.allowance == 0) return retire(item);
    }
  }

  void move_to_commons(stream_heap& retired) CUPOOL_LOCKED {
    const heap_lock from{retired};
    const heap_lock to{commons_};
    std::uint64_t next = UINT64_MAX;
    for (segment& owned : retired.segments()) {
      const std::uint64_t stamp = retired.newest_stamp_in(owned);
      if (stamp <= retired.finished_epoch()) {
        if (owned.is_run()) bequests_.push_back(owned.base);
        commons_.blocks().adopt(owned);
      } else {
        next = std::min(next, stamp);
      }
    }
    retired.next_departure = next;
  }

  stream_heap& blank(heap_role role, CUstream stream) CUPOOL_LOCKED {
    stream_heap& item = spare_.empty() ? all_.emplace_back(depot_, books_, role) : spare_.front();
    CUPOOL_ASSERT(item.segments().empty() && item.holds.empty() && item.allowance == 0);
    spare_.remove(item);
    item.role = role;
    item.stream = stream;
    item.thread = std::this_thread::get_id();
    item.has_donated = item.missed_after_donating = false;
    return item;
  }

  heap_directory& directory_;
  const std::size_t most_streams_;
  record_depot depot_;
  ledger books_;
  std::list<event_pool> event_pools_ CUPOOL_POOL_GUARDED;
  std::deque<stream_heap> all_ CUPOOL_POOL_GUARDED;
  std::vector<stream_heap*> synchronous_ CUPOOL_POOL_GUARDED;
  stream_heap& commons_;
  stream_heap* limbo_ CUPOOL_POOL_GUARDED = nullptr;
  stream_heap* secluded_ CUPOOL_POOL_GUARDED = nullptr;
  /// By their last call that was no hit, oldest first.
  list<stream_heap, &stream_heap::among_peers> streams_ CUPOOL_POOL_GUARDED;
  list<stream_heap, &stream_heap::among_peers> spare_ CUPOOL_POOL_GUARDED;
  list<stream_heap, &stream_heap::among_waiting> waiting_ CUPOOL_POOL_GUARDED;
  std::vector<pooled_event> unreported_ CUPOOL_POOL_GUARDED;
  std::vector<std::uintptr_t> bequests_ CUPOOL_POOL_GUARDED;
  std::bitset<all_seats> seats_ CUPOOL_POOL_GUARDED;
  std::uint64_t waits_for_device_ CUPOOL_POOL_GUARDED = 0;
  bool has_loose_frees_ CUPOOL_POOL_GUARDED = false;
  bool has_missed_a_birth_ CUPOOL_POOL_GUARDED = false;
  std::size_t heaps_with_allowance_ CUPOOL_POOL_GUARDED = 0;
  std::size_t total_allowance_ CUPOOL_POOL_GUARDED = 0;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
