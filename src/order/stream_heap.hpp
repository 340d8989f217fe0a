// A heap together with what ties it to a stream.
//
//   fence  an event on the heap's stream
//   epoch  the stretch of the heap's life between two fences; a block's stamp is the last epoch in which the
//          stream may have used it
//   hold   any other reason why a block cannot be reused yet
//   loose  of a heap: only a context fence, which follows all streams, completes its stamps
#pragma once

#include <algorithm>
#include <cupool/detail/hit/locked_heap.hpp>
#include <deque>
#include <thread>

#include "ledger.hpp"
#include "timeline.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

struct graph_memory;

enum class heap_role {
  stream,
  synchronous,  ///< Serves one seat's synchronous calls. No work is pending on its free memory.
  lane,         ///< Serves one stream of one capture, and belongs to that graph.
  retired,      ///< Its stream or graph is gone. Its segments leave as their fences complete.
  commons,      ///< Has finished memory that is no stream's. Its holds end only with a wait for the device.
  spare,
};

/// The pool's mutex guards every field that this adds.
class stream_heap : public locked_heap, public account {
 public:
  /// Keeps `item`, of any heap, from reuse until an epoch of this one has completed.
  struct hold {
    std::uint64_t epoch;
    block* item;
    std::size_t bytes;  ///< What it adds to the ledger's `held_bytes`.
  };

  /// The frees of other heaps' blocks on its stream, in the present epoch, that recorded no fence.
  struct free_batch {
    std::size_t frees = 0;
    std::size_t weight = 0;          ///< The size of their segments.
    std::uint64_t fenced_frees = 0;  ///< The earlier ones that did.
    bool is_open = false;
  };

  stream_heap(record_depot& depot, ledger& pools, heap_role initial)
      : locked_heap{depot}, books{pools}, role{initial} {
    if (initial == heap_role::commons) keep_no_zone_stamps();
  }

  /// Can change whenever the pool's mutex is released.
  static stream_heap& owner_of(const segment& owned) noexcept CUPOOL_LOCKED {
    return static_cast<stream_heap&>(*owned.owner);
  }

  // No hit changes these, so the pool's mutex is enough to read them.
  [[nodiscard]] std::uint64_t epoch() const noexcept CUPOOL_LOCKED { return current_stamp(); }
  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): they add the annotation.
  [[nodiscard]] const segment_list& segments() const noexcept CUPOOL_LOCKED { return heap::segments(); }
  [[nodiscard]] std::size_t owned_bytes(segment_kind kind) const noexcept CUPOOL_LOCKED {
    return heap::owned_bytes(kind);
  }
  [[nodiscard]] std::size_t runs() const noexcept CUPOOL_LOCKED { return heap::runs(); }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)

  /// Of its stream. A change needs both locks, so either is enough to read it.
  [[nodiscard]] unsigned long long id() const noexcept CUPOOL_LOCKED CUPOOL_UNANALYSED { return stream_id; }

  /// Returns the epoch that it ends.
  std::uint64_t end_epoch() noexcept CUPOOL_LOCKED CUPOOL_REQUIRES(lock) {
    freed_since_token += touched_bytes() + stamped_run_bytes();
    advance_stamp();
    if (std::exchange(batch.frees, 0) != 0) --books.batches;
    books.batched_bytes -= std::exchange(batch.weight, 0);
    return epoch() - 1;
  }

  void add_to_batch(std::size_t weight) noexcept CUPOOL_LOCKED {
    if (batch.frees++ == 0) ++books.batches;
    batch.weight += weight;
    books.batched_bytes += weight;
  }

  /// The fences that complete its stamps.
  [[nodiscard]] timeline& stamp_fences() noexcept CUPOOL_LOCKED { return is_loose ? context_fences : fences; }
  /// Memory with at most this stamp has finished, as of the last poll.
  [[nodiscard]] std::uint64_t finished_epoch() const noexcept CUPOOL_LOCKED {
    return (is_loose ? context_fences : fences).completed();
  }

  void make_loose() noexcept CUPOOL_LOCKED CUPOOL_REQUIRES(lock) {
    if (!std::exchange(is_loose, true)) context_fences.complete_through(fences.completed());
  }

  /// Whether no work can touch `item` once it is free, as of the last poll.
  [[nodiscard]] bool has_finished_with(const block& item) const noexcept CUPOOL_LOCKED CUPOOL_REQUIRES(lock) {
    return stamp_of(item) <= finished_epoch();
  }

  /// The same for each block of `owned`, which can then leave this heap.
  [[nodiscard]] bool has_finished_with(const segment& owned) const noexcept CUPOOL_LOCKED
      CUPOOL_REQUIRES(lock) {
    const std::uint64_t completed = finished_epoch();
    if (owned.is_run()) return owned.newest_zone_stamp() <= completed;
    return owned.find_block([&](const block& item) { return stamp_of(item) > completed; }) == nullptr;
  }

  /// The epoch that has to complete for that.
  [[nodiscard]] std::uint64_t newest_stamp_in(const segment& owned) const noexcept CUPOOL_REQUIRES(lock) {
    if (owned.is_run()) return owned.newest_zone_stamp();
    std::uint64_t newest = 0;
    owned.for_each_block([&](const block& item) { newest = std::max(newest, stamp_of(item)); });
    return newest;
  }

  /// For a heap that has a stream: whether memory may go back to the source in that stream's order.
  [[nodiscard]] bool stream_takes_returns() const noexcept CUPOOL_LOCKED {
    return !is_loose && !may_lose_frees(stream, context_id, fences.events().context().id);
  }

  void note_return() noexcept CUPOOL_LOCKED {
    last_return = epoch();
    fences.driver_must_hear();
  }

  [[nodiscard]] bool has_pending_return() const noexcept CUPOOL_LOCKED {
    return last_return > finished_epoch();
  }

  void update_account() noexcept CUPOOL_LOCKED CUPOOL_REQUIRES(lock) {
    const std::size_t for_graph = role == heap_role::lane ? free_bytes() : 0;
    books.lane_bytes += for_graph - std::exchange(in_lane, for_graph);
    if (role == heap_role::lane) return;
    books.enter(*this, std::max(allowance, idle_bytes()), std::max(allowance, free_bytes()));
    if (free_run_bytes() == 0) {
      books.with_free_runs.remove(*this);
    } else if (!with_free_runs.linked && role != heap_role::commons) {
      books.with_free_runs.push_back(*this);
    }
  }

  ledger& books;
  heap_role role CUPOOL_POOL_GUARDED;
  /// It may be destroyed, so pass it to the driver only during a call that was given it.
  CUstream stream CUPOOL_POOL_GUARDED = nullptr;
  // With `stream`, these two say which default stream it is.
  std::thread::id thread CUPOOL_POOL_GUARDED;
  unsigned long long context_id CUPOOL_POOL_GUARDED = 0;
  graph_memory* graph CUPOOL_POOL_GUARDED = nullptr;  ///< Of a lane.
  timeline fences CUPOOL_POOL_GUARDED;
  timeline context_fences CUPOOL_POOL_GUARDED;  ///< While it is loose.
  std::deque<hold> holds CUPOOL_POOL_GUARDED;   ///< Oldest first.
  free_batch batch CUPOOL_POOL_GUARDED;
  /// The last epoch in which a segment went back to the source on this stream, or whose work may use the old
  /// address of a page that has moved.
  std::uint64_t last_return CUPOOL_POOL_GUARDED = 0;
  /// Of a retired heap: no segment can leave before this epoch has completed.
  std::uint64_t next_departure CUPOOL_POOL_GUARDED = 0;
  std::size_t allowance CUPOOL_POOL_GUARDED = 0;       ///< What `fence_limit` goes back to after a fence.
  std::uint64_t fenced_frees CUPOOL_POOL_GUARDED = 0;  ///< They count towards an allowance.
  /// What its frees have returned to the source since its `allocations` were `streak_began_at`.
  std::size_t returned_in_streak CUPOOL_POOL_GUARDED = 0;
  std::uint64_t streak_began_at CUPOOL_POOL_GUARDED = 0;
  /// What has come from the source on its stream, or gone back there, since its last fence.
  std::size_t unfenced_traffic CUPOOL_POOL_GUARDED = 0;
  /// The memory that has come to depend on its stream since that last left a token.
  std::size_t freed_since_token CUPOOL_POOL_GUARDED = 0;
  bool owes_token CUPOOL_POOL_GUARDED = false;       ///< Whatever that amounts to.
  std::uint64_t last_token CUPOOL_POOL_GUARDED = 0;  ///< The epoch that it ended.
  bool has_donated CUPOOL_POOL_GUARDED = false;      ///< Another heap took some of its memory.
  /// So its stream is in use, and taking more would only thrash.
  bool missed_after_donating CUPOOL_POOL_GUARDED = false;
  list_link<stream_heap> among_peers;  ///< In the list of stream heaps, or of spare ones.
  list_link<stream_heap> among_waiting;
};

inline stream_heap& owner_of(const segment& owned) noexcept CUPOOL_LOCKED {
  return stream_heap::owner_of(owned);
}
inline stream_heap& owner_of(const block& item) noexcept CUPOOL_LOCKED { return owner_of(*item.parent); }

/// Locks a heap and settles it, and at the end updates its account. Only the holder of the pool's mutex may,
/// so it can lock two in either order.
class CUPOOL_SCOPED_LOCK heap_lock {
 public:
  explicit heap_lock(stream_heap& target) noexcept CUPOOL_ACQUIRES(target.lock)
      : lock_{target}, target_{target} {
    target.blocks().settle();
  }
  /// On the constructor, CUPOOL_LOCKED would mean that this takes over the pool's mutex.
  ~heap_lock() CUPOOL_RELEASES() CUPOOL_LOCKED CUPOOL_UNANALYSED { target_.update_account(); }

 private:
  hit_lock lock_;
  stream_heap& target_;
};

inline bool has_idle_segments(stream_heap& item) noexcept CUPOOL_LOCKED {
  const heap_lock lock{item};
  return !item.blocks().idle_segments().empty();
}

/// Whoever adds a hold must drop it. A live block's first one also needs its heap's lock, since hits look at
/// it.
inline void add_hold(block& item) noexcept CUPOOL_LOCKED {
  CUPOOL_ASSERT(item.state != block::status::free && item.hold_count != UINT32_MAX);
  ++item.hold_count;
}

/// If the block has been freed and this was its last hold, it becomes free, and its record may be gone.
inline void drop_hold(stream_heap& owner, block& item) noexcept CUPOOL_LOCKED CUPOOL_REQUIRES(owner.lock) {
  CUPOOL_ASSERT(&owner == &owner_of(item) && item.state != block::status::free && item.hold_count != 0);
  if (--item.hold_count == 0 && item.state == block::status::withheld) owner.blocks().reinstate(item);
}

/// The same, without its heap's lock.
inline void drop_hold(block& item) noexcept CUPOOL_LOCKED {
  if (item.state == block::status::withheld && item.hold_count > 1) {  // No hit looks at this count.
    --item.hold_count;
    return;
  }
  stream_heap& owner = owner_of(item);
  const heap_lock lock{owner};
  drop_hold(owner, item);
}

/// Makes the next free on the heap's stream record a fence.
inline void request_fence(stream_heap& item) noexcept CUPOOL_LOCKED {
  const heap_lock lock{item};
  item.fence_limit = 0;
  item.batch.is_open = false;
}

/// Ends the heap's epoch, and returns it. That comes before the record, so that a free which races with the
/// fence is stamped with the next epoch.
inline std::uint64_t promise_fence(stream_heap& item) noexcept CUPOOL_LOCKED {
  const heap_lock lock{item};
  const std::uint64_t epoch = item.end_epoch();
  item.fence_limit = item.allowance;
  item.unfenced_traffic = 0;
  item.fences.promise(epoch);
  return epoch;
}

inline void drop_completed_holds(stream_heap& item) noexcept CUPOOL_LOCKED {
  std::deque<stream_heap::hold>& holds = item.holds;
  const std::uint64_t completed = item.fences.completed();
  const auto front_has_ended = [&]() CUPOOL_LOCKED {
    return !holds.empty() && holds.front().epoch <= completed;
  };
  while (front_has_ended()) {
    stream_heap& owner = owner_of(*holds.front().item);
    const heap_lock lock{owner};
    for (; front_has_ended() && &owner_of(*holds.front().item) == &owner; holds.pop_front()) {
      item.books.held_bytes -= holds.front().bytes;
      drop_hold(owner, *holds.front().item);
    }
  }
}

/// Finds out how far the heap's stream has got. A failure only leaves its fences pending.
inline CUresult poll_fences(stream_heap& item) noexcept CUPOOL_LOCKED {
  const CUresult result = item.fences.poll();
  if (item.is_loose) {
    item.context_fences.poll();
    item.fences.complete_through(item.context_fences.completed());
  }
  drop_completed_holds(item);
  return result;
}

/// For epochs that are known to have ended on every stream, without their fences being asked.
inline void complete_through(stream_heap& item, std::uint64_t epoch) noexcept CUPOOL_LOCKED {
  CUPOOL_ASSERT(epoch < item.epoch());
  item.fences.complete_through(epoch);
  item.context_fences.complete_through(epoch);
  drop_completed_holds(item);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
