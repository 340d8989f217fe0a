// One attempt at an allocation that was no hit: its request, its heap, and getting it a segment.
#pragma once

#include <optional>

#include "../../driver/profiler.hpp"
#include "../core/collect.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

struct request {
  std::size_t bytes;
  std::size_t alignment;
  /// Empty for memory that is usable at once, and so on any stream.
  std::optional<stream_identity> stream;
  waiting may_wait = waiting::allowed;

  /// It is in no capture.
  [[nodiscard]] bool is_eager() const noexcept { return !stream || stream->eager(); }
  [[nodiscard]] std::size_t size() const noexcept { return round_up(bytes, granule); }
  [[nodiscard]] std::size_t padded() const noexcept { return padded_size(size(), alignment); }
};

enum class reuse { likely, unlikely };

/// The request's heap can change hands while the mutex is released, so this releases it for its users, and
/// then finds the heap again.
class attempt {
 public:
  pool_lock& lock;
  cache_core& cache;
  const request& wanted;

  attempt(pool_lock& held, const request& asked) CUPOOL_LOCKED : lock{held},
                                                                 cache{held.cache},
                                                                 wanted{asked},
                                                                 heap_{&find_heap()} {}

  [[nodiscard]] stream_heap& own_heap() const noexcept { return *heap_; }
  [[nodiscard]] bool in_capture() const noexcept CUPOOL_LOCKED { return heap_->role == heap_role::lane; }

  /// The request's heap if the source may be given its stream.
  [[nodiscard]] stream_heap* eager_heap() const noexcept CUPOOL_LOCKED {
    return heap_->role == heap_role::stream ? heap_ : nullptr;
  }

  /// Of the segment that the request's block belongs in.
  [[nodiscard]] segment_kind kind() const noexcept CUPOOL_LOCKED {
    if (wanted.padded() <= largest_small_block) return segment_kind::small;
    if (in_capture()) return segment_kind::large;
    if (cache.cuts_runs) return segment_kind::run;
    return wanted.padded() <= largest_medium_block ? segment_kind::medium : segment_kind::large;
  }

  void flush() CUPOOL_LOCKED {
    if (lock.flush()) find_heap_again();
  }

  /// For whoever has released the mutex through `lock`.
  void find_heap_again() CUPOOL_LOCKED { heap_ = &find_heap(); }

  template <class Call>
  void unlocked(Call call) CUPOOL_LOCKED {
    lock.unlocked(call);
    find_heap_again();
  }

  void await_releases() CUPOOL_LOCKED {
    unlocked([&] { cache.source->await_releases(); });
  }

  /// Serves the request from a new segment, for which the source is asked for `bytes`. Null if there is no
  /// room. Flush first, and take `bytes` from what the store says then.
  void* add_segment(segment_kind kind, std::size_t bytes, reuse outlook = reuse::likely) CUPOOL_LOCKED {
    const profiler_range range{"grow"};
    segment_store::map::node_type record = cache.store.blank();
    segment& fresh = record.mapped();
    fresh.size = round_up(bytes, granule);
    fresh.kind = kind;
    fresh.one_off = outlook == reuse::unlikely;
    if (fresh.size > cache.store.room() || !fits_beside_returns(fresh.size)) return nullptr;
    CUstream stream = eager_heap() != nullptr ? heap_->stream : nullptr;
    const std::uintptr_t base = fresh.base = acquire(bytes, stream);

    try {
      find_heap_again();
      if (base == 0) return nullptr;
      const heap_lock locked{*heap_};
      heap_->blocks().prepare_to_add();
      // The source's memory may still be in use by work that is queued on the stream.
      const std::uint64_t stamp = stream != nullptr ? heap_->epoch() : 0;
      segment& added = cache.store.insert(std::move(record));
      const block& item = heap_->blocks().add(added, stamp, wanted.size(), wanted.alignment);
      if (stream != nullptr && (traffic_needs_fence(cache, *heap_, added.size) ||
                                cache.heaps.has_missed_a_birth() || heap_->fence_limit == 0))
        lock.fence_birth(added);
      return item.pointer();
    } catch (...) {
      if (base != 0) lock.unlocked([&] { cache.source->release({base, bytes}, stream); });
      throw;
    }
  }

 private:
  stream_heap& find_heap() CUPOOL_LOCKED {
    if (wanted.stream && wanted.stream->eager()) return lock.heap_of(*wanted.stream);
    if (wanted.stream && wanted.stream->capturing()) return cache.graphs.lane_of(*wanted.stream);
    return cache.heaps.synchronous();
  }

  /// Whether the source can have `size` bytes more beside what `return_log` has.
  bool fits_beside_returns(std::size_t size) CUPOOL_LOCKED {
    return_log& returns = cache.returns;
    if (returns.bytes() == 0 || returns.take_back(*heap_, size)) return true;
    const std::size_t room = saturating_minus(segment_store::with_margin(cache.store.capacity),
                                              cache.store.counted_bytes() + size);
    if (returns.bytes() > room) returns.poll();
    return returns.bytes() <= room;
  }

  /// With the mutex released: a gibibyte of pinned memory takes a quarter of a second.
  std::uintptr_t acquire(std::size_t bytes, CUstream stream) CUPOOL_LOCKED {
    const segment_store::transit counted{cache.store, round_up(bytes, granule)};
    ++cache.store.source_calls;
    return lock.unlocked([&] { return cache.source->acquire(bytes, stream); });
  }

  stream_heap* heap_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
