// All that a hit touches: a heap with its lock, and the directory that finds it without one.
#pragma once

#include <array>
#include <atomic>
#include <cupool/detail/base/seats.hpp>
#include <cupool/detail/base/spin_lock.hpp>
#include <cupool/detail/heap/heap.hpp>
#include <cupool/detail/hit/stream_query.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Comes before the heap, so that they share its first cache line. Changing these needs the pool's mutex too.
struct heap_header {
  static constexpr unsigned long long no_stream = ~0ULL;

  spin_lock lock;
  std::atomic<std::uintptr_t> key{0};  ///< In the directory, or zero.
  unsigned long long stream_id CUPOOL_GUARDED_BY(lock) = no_stream;
  /// Frees skip their fence while the heap's `kept_bytes` stay below this. Zero fences them all.
  std::size_t fence_limit CUPOOL_GUARDED_BY(lock) = 0;
  /// The same for its `touched_bytes`. A live block keeps its stamp, so one that is freed elsewhere after the
  /// stream's end can put its whole segment out of reach.
  std::size_t touch_limit CUPOOL_GUARDED_BY(lock) = 0;
  /// It has had a loose free, so any stream may still use its free memory. Either lock is enough to read
  /// this.
  bool is_loose = false;
};

/// It is reused but not destroyed before its pool, so a stale pointer can still be locked and checked.
class locked_heap : public heap_header, protected heap {
 public:
  explicit locked_heap(record_depot& depot) : heap{depot} {}

  CUPOOL_INLINE heap& blocks() noexcept CUPOOL_REQUIRES(lock) { return *this; }

  std::atomic<locked_heap*> next_in_bucket{nullptr};
  std::size_t headroom CUPOOL_GUARDED_BY(lock) = 0;  ///< See `live_gauge`.
};

/// How a hit locks a heap. It takes no other lock meanwhile, apart from the depot's.
class CUPOOL_SCOPED_LOCK hit_lock {
 public:
  CUPOOL_INLINE explicit hit_lock(locked_heap& target) noexcept CUPOOL_ACQUIRES(target.lock)
      : lock_{target.lock} {
    lock_.lock();
  }
  hit_lock(const hit_lock&) = delete;
  hit_lock& operator=(const hit_lock&) = delete;
  CUPOOL_INLINE ~hit_lock() CUPOOL_RELEASES() { lock_.unlock(); }

 private:
  spin_lock& lock_;
};

/// A reader that races with a writer may miss, or find a heap that has just changed hands, so it checks what
/// it found under that heap's lock.
class heap_directory {
 public:
  /// A created stream goes by its handle, so that a successor finds the old heap and retires it. Handles are
  /// even.
  CUPOOL_INLINE static std::uintptr_t key_of(CUstream stream, unsigned long long id) noexcept {
    return is_default_stream(stream) ? id << 1 | 1 : reinterpret_cast<std::uintptr_t>(stream);
  }

  [[nodiscard]] CUPOOL_INLINE locked_heap* find(std::uintptr_t key) const noexcept {
    locked_heap* item = buckets_[bucket(key)].load(std::memory_order_acquire);
    while (item != nullptr && CUPOOL_UNLIKELY(item->key.load(std::memory_order_relaxed) != key)) {
      item = item->next_in_bucket.load(std::memory_order_acquire);
    }
    return item;
  }

  /// Null until that seat's first synchronous miss. It never changes after that.
  [[nodiscard]] CUPOOL_INLINE locked_heap* synchronous(unsigned seat) const noexcept {
    return synchronous_[seat].load(std::memory_order_acquire);
  }
  void set_synchronous(unsigned seat, locked_heap& item) noexcept CUPOOL_LOCKED {
    synchronous_[seat] = &item;
  }

  void insert(locked_heap& item) noexcept CUPOOL_LOCKED {
    CUPOOL_ASSERT(item.key != 0 && find(item.key) == nullptr);
    std::atomic<locked_heap*>& first = buckets_[bucket(item.key)];
    item.next_in_bucket = first.load();
    first = &item;
  }

  void remove(locked_heap& item) noexcept CUPOOL_LOCKED {
    CUPOOL_ASSERT(find(item.key) == &item);
    std::atomic<locked_heap*>* link = &buckets_[bucket(item.key)];
    while (link->load() != &item) link = &link->load()->next_in_bucket;
    *link = item.next_in_bucket.load();
  }

 private:
  /// A bucket for each heap that a pool keeps for streams.
  static constexpr unsigned bucket_bits = 10;

  CUPOOL_INLINE static std::size_t bucket(std::uintptr_t key) noexcept {
    return key * fibonacci_hash >> (64 - bucket_bits);
  }

  std::array<std::atomic<locked_heap*>, 1 << bucket_bits> buckets_{};
  std::array<std::atomic<locked_heap*>, all_seats> synchronous_{};
};

}  // namespace detail
CUPOOL_END_NAMESPACE
