// Changing the size of a live block in a run, without copying it.
#pragma once

#include "allocate.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Null unless a live block in a run starts there.
inline block* find_in_run(cache_core& cache, const void* pointer) noexcept CUPOOL_LOCKED {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  const segment* const run = cache.store.containing(address);
  if (run == nullptr || !run->is_run()) return nullptr;
  stream_heap& owner = owner_of(*run);
  const heap_lock lock{owner};
  return owner.blocks().find_live(address);
}

/// The rest becomes a block of its own, and is freed like any other.
inline bool shrink_block(engine& cache, CUstream stream, block& item, std::size_t size) CUPOOL_UNLOCKED {
  void* rest = nullptr;
  {
    pool_lock lock{cache};
    collect_some(lock);
    stream_heap& owner = owner_of(item);
    const heap_lock locked{owner};
    if (item.hold_count != 0) return false;
    const std::size_t spaced = round_up(size, block_spacing);
    if (spaced < item.size) rest = owner.blocks().split_live(item, spaced).pointer();
    cache.gauge.remove(own_seat(), item.live_size() - size);
    owner.blocks().extend(item, size);
  }
  if (rest != nullptr) deallocate_in_order(cache.frees, {stream, true}, rest, 0);
  return true;
}

/// A block of another heap can come to `own` only if that heap has finished with its memory.
inline bool bring_to(cache_core& cache, stream_heap& own, block& item) CUPOOL_LOCKED {
  stream_heap& from = owner_of(item);
  if (&from == &own) return true;
  poll_fences(from);
  const heap_lock lock{from};
  if (item.parent->newest_zone_stamp(item.span()) > from.finished_epoch()) return false;
  const heap_lock also{own};
  hand_over(cache, from, {{&item, item.span()}}, own, 0);
  return true;
}

inline bool grow_block(engine& cache, block* item, const request& added, void*& pointer) CUPOOL_UNLOCKED {
  const auto try_once = [&](pressure how) {
    pool_lock lock{cache};
    const live_meter::admission admitted{cache.meter, added.size()};
    if (!admitted) return block_growth::no_room;
    attempt current{lock, added};
    collect_some(lock);
    current.flush();
    if (!bring_to(cache, current.own_heap(), *item)) return block_growth::better_copied;
    const block_growth growth = cache.supplies->grow_block(current, item, pointer, how);
    if (growth == block_growth::done) admitted.make_live();
    return growth;
  };
  block_growth result =
      could_ever_fit(cache, added.size()) ? try_once(pressure::none) : block_growth::no_room;
  if (result == block_growth::no_room) {
    // An ordinary allocation takes every step of exhaustion, and its free leaves the room to this stream.
    CUstream stream = added.stream->handle;
    deallocate_in_order(cache.frees, {stream, true}, allocate_or_throw(cache, stream, added.bytes, granule),
                        added.bytes);
    result = try_once(pressure::exhaustion);
  }
  return result == block_growth::done;
}

/// See `block_cache::resize`.
inline bool resize_block(engine& cache, CUstream stream, void*& pointer, std::size_t bytes) CUPOOL_UNLOCKED {
  if (bytes <= largest_small_block || bytes > std::min(largest_request, cache.can.most_bytes)) return false;
  block* item = nullptr;
  {
    const pool_guard guard{cache};
    item = find_in_run(cache, pointer);
  }
  if (item == nullptr) return false;
  const driver_scope scope{cache.source->service};
  if (scope.borrowed_context() && is_default_stream(stream)) return false;
  const stream_identity identity = identify(stream);
  if (!identity.eager()) return false;
  const std::size_t size = round_up(bytes, granule), before = item->live_size();
  if (size == before) return true;
  return size < before ? shrink_block(cache, stream, *item, size)
                       : grow_block(cache, item, {size - before, granule, identity}, pointer);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
