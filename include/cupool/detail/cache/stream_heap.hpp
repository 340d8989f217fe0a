// A heap together with what ties it to a stream, and the directory that finds it without a lock.
#pragma once

#include <array>
#include <atomic>
#include <cupool/detail/cache/heap.hpp>
#include <cupool/detail/cache/spin_lock.hpp>
#include <cupool/detail/cache/timeline.hpp>
#include <cupool/detail/driver/stream.hpp>
#include <deque>
#include <mutex>
#include <thread>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

struct graph_arena;

enum class heap_role {
  stream,
  host,     ///< Serves the synchronous calls. No work is pending on its free memory.
  lane,     ///< Serves one stream of one capture, and belongs to that graph.
  retired,  ///< Its stream or graph is gone. Its segments leave as their fences complete.
  orphans,  ///< Keeps what left a retired heap. Its holds have no known stream.
  spare,
};

/// All that a hit reads besides the heap, in the heap's first cache line. Changed under both locks.
struct heap_header {
  static constexpr unsigned long long nobody = ~0ULL;

  spin_lock lock;
  std::atomic<std::uintptr_t> key{0};
  unsigned long long stream_id = nobody;
  /// Frees skip their fence while the unfenced idle bytes stay below this. Zero fences them all.
  std::size_t fence_limit = 0;
};

/// `lock` guards the heap; the pool's mutex, taken first, guards the members below. A heap is reused but not
/// destroyed before its pool, so a stale pointer can still be locked and checked.
struct stream_heap : heap_header, heap {
  struct hold {
    std::uint64_t epoch;
    block* item;
  };

  stream_heap(record_depot& depot, heap_role initial) : heap{depot}, role{initial} {}

  /// Whether no work of this heap's stream can touch the free memory of `owned`, as of the last poll.
  [[nodiscard]] bool has_finished_with(const segment& owned) const noexcept {
    return owned.stamp <= fences.completed();
  }

  /// For a heap that has a stream. Driver 580 loses for good a free that is pending on a green context's
  /// default stream when that context is destroyed.
  [[nodiscard]] bool stream_takes_frees() const noexcept {
    return !is_default_stream(stream) || context_id == fences.events().context().id;
  }

  void note_driver_free() noexcept {
    last_driver_free = epoch();
    fences.driver_must_hear();
  }

  std::atomic<stream_heap*> next_in_bucket{nullptr};
  heap_role role;
  CUstream stream =
      nullptr;  ///< To compare and to show. It may be destroyed, so never pass it to the driver.
  // With `stream`, these say which default stream it is.
  std::thread::id thread;
  unsigned long long context_id = 0;
  graph_arena* arena = nullptr;
  timeline fences;
  std::deque<hold> holds;              ///< Blocks of any heap that wait for this stream, oldest first.
  std::uint64_t last_driver_free = 0;  ///< The last epoch in which this stream returned a segment.
  std::uint64_t fenced_frees = 0;
  std::size_t allowance = 0;           ///< What `fence_limit` goes back to after a fence.
  bool robbed = false;                 ///< Another heap took one of its segments.
  bool missed_after_robbery = false;   ///< So its stream is in use, and taking more would only thrash.
  list_link<stream_heap> among_peers;  ///< In the list of stream heaps, or of spare ones.
  list_link<stream_heap> among_active;
};

inline stream_heap& owner_of(const segment& owned) noexcept {
  return static_cast<stream_heap&>(*owned.owner);
}

/// Locks a heap and settles it.
class heap_lock {
 public:
  explicit heap_lock(stream_heap& target) noexcept : lock_{target.lock} { target.settle(); }

 private:
  std::lock_guard<spin_lock> lock_;
};

/// Writers hold the pool's mutex. A reader that races with one may miss, or find a heap that has just changed
/// hands, so it checks what it found under that heap's lock.
class heap_directory {
 public:
  /// A created stream goes by its handle, so that a free need not ask for its id. Handles are even.
  CUPOOL_INLINE static std::uintptr_t key_of(CUstream stream, unsigned long long id) noexcept {
    return is_default_stream(stream) ? id << 1 | 1 : reinterpret_cast<std::uintptr_t>(stream);
  }

  [[nodiscard]] CUPOOL_INLINE stream_heap* find(std::uintptr_t key) const noexcept {
    stream_heap* item = buckets_[bucket(key)].load(std::memory_order_acquire);
    while (item != nullptr && CUPOOL_UNLIKELY(item->key.load(std::memory_order_relaxed) != key)) {
      item = item->next_in_bucket.load(std::memory_order_acquire);
    }
    return item;
  }

  void insert(stream_heap& item) noexcept {
    std::atomic<stream_heap*>& first = buckets_[bucket(item.key)];
    item.next_in_bucket = first.load();
    first = &item;
  }

  void remove(stream_heap& item) noexcept {
    std::atomic<stream_heap*>* link = &buckets_[bucket(item.key)];
    while (link->load() != &item) link = &link->load()->next_in_bucket;
    *link = item.next_in_bucket.load();
  }

 private:
  CUPOOL_INLINE static std::size_t bucket(std::uintptr_t key) noexcept {
    return key * 0x9e3779b97f4a7c15 >> 54;
  }

  std::array<std::atomic<stream_heap*>, 1024> buckets_{};
};

}  // namespace detail
CUPOOL_END_NAMESPACE
