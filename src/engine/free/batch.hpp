// One fence for many frees of small blocks on another stream than their heap's.
//
// Each such block still gets its hold, on the freeing stream's present epoch. Only the fence that ends that
// epoch is put off. If the stream goes quiet, its last batch waits for the whole device, so batches are
// bounded.
#pragma once

#include <algorithm>

#include "../core/budget.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Counts a free that a fence follows, and lets the stream's next ones share one if it has made enough.
inline void open_batch(stream_heap& on) noexcept CUPOOL_LOCKED {
  on.batch.is_open = earns_trust(on.batch.fenced_frees, on.books.batches, crowd_of_batches);
}

/// The heap of an eager stream, if its batch is open. A new stream with an old handle has earned none.
inline stream_heap* find_open_batch(cache_core& cache, CUstream stream) noexcept CUPOOL_LOCKED {
  stream_identity freeing{stream_identity::kind::eager, stream};
  stream_heap* const on = try_get_id(stream, freeing.id) ? cache.heaps.find(freeing) : nullptr;
  return on != nullptr && on->batch.is_open ? on : nullptr;
}

/// What a hold on `item` would keep from the source, beyond what the batch keeps already.
inline std::size_t weight_in_batch(const stream_heap& on, const block& item) noexcept CUPOOL_LOCKED {
  for (auto hold = on.holds.rbegin(); hold != on.holds.rend() && hold->epoch == on.epoch(); ++hold) {
    if (hold->item->parent == item.parent) return 0;
  }
  return item.parent->size;
}

/// For a block that was just withheld, and has only its free's hold. If this says yes, that hold is now one
/// on the eager `stream`, and the free is done.
inline bool join_batch(cache_core& cache, CUstream stream, block& item) noexcept CUPOOL_LOCKED try {
  const stream_heap& owner = owner_of(item);
  const bool is_own = owner.stream == stream &&
                      (stream != CU_STREAM_PER_THREAD || owner.thread == std::this_thread::get_id());
  if (is_own || item.hold_count != 1 || owner.graph != nullptr) return false;
  if (item.parent->kind != segment_kind::small || item.parent->transient || is_bounded(cache)) return false;
  stream_heap* const on = find_open_batch(cache, stream);
  if (on == nullptr || on == &owner || on->batch.frees == most_frees_in_batch || !may_hold(cache, item))
    return false;

  // Each leaves as much as it takes, so that a few dead streams cannot end all batching.
  const std::size_t weight = weight_in_batch(*on, item);
  const std::size_t all = cache.heaps.books().batched_bytes + weight;
  if (weight != 0 && all + on->batch.weight + weight > budget(cache) / batches_divisor) return false;
  cache.heaps.hold(*on, item, item.size);
  on->add_to_batch(weight);
  drop_hold(item);
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
