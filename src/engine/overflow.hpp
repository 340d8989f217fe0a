// Segments that are partly host memory, for the requests that have found no room.
//
// Outside a capture they are in a heap that no hit and no search reaches, and go back as soon as they are
// idle. So no request gets host memory by chance.
//
// That heap belongs to no stream, so each free there on a stream leaves a hold. test/core/overflow.cpp checks
// that no ordinary request gets memory in such a segment.
#pragma once

#include "allocate.hpp"
#include "trim.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Gives the machine all free memory, without forgetting what the program usually needs.
inline void release_all_free(engine& cache, waiting for_work) CUPOOL_UNLOCKED {
  if (for_work == waiting::allowed && find_pending_work(cache, wanted_memory::idle_segments).any())
    wait_for_device_between_captures(cache);
  {
    pool_lock lock{cache};
    give_back_finished(lock);
    lock.flush();
    cache.supplies->release(lock, SIZE_MAX, waiting::forbidden);
    cache.meter.stop_if_within_limit();
  }
  cache.source->trim_to(0);
}

/// For new device pages.
inline std::size_t room_beside_overflow(cache_core& cache) noexcept CUPOOL_LOCKED {
  return cache.gauge.is_metered()
             ? 0
             : saturating_minus(cache.store.capacity, cache.store.counted_bytes()) / zone * zone;
}

inline stream_heap& overflow_heap_of(cache_core& cache, const request& wanted) CUPOOL_LOCKED {
  return wanted.stream && wanted.stream->capturing() ? cache.graphs.lane_of(*wanted.stream)
                                                     : cache.heaps.secluded();
}

/// Small blocks share their segments. Null if none has room.
inline void* take_small_overflow(cache_core& cache, const request& wanted) CUPOOL_UNLOCKED {
  const pool_guard guard{cache};
  stream_heap& from = cache.heaps.secluded();
  const heap_lock lock{from};
  block* const gap = from.blocks().best_fit(segment_kind::small, wanted.size(), wanted.alignment);
  if (gap == nullptr) return nullptr;
  void* const found = from.blocks().take_from(*gap, wanted.size(), wanted.alignment).pointer();
  cache.gauge.add(own_seat(), wanted.size());
  return found;
}

inline void* add_overflow_segment(cache_core& cache, const request& wanted,
                                  overflow_mapper& mapper) CUPOOL_UNLOCKED {
  pool_lock lock{cache};
  segment_store::map::node_type record = cache.store.blank();
  segment& fresh = record.mapped();
  fresh.size = round_up(wanted.padded(), zone);
  fresh.kind = wanted.padded() <= largest_small_block ? segment_kind::small : segment_kind::large;
  fresh.origin = segment_origin::overflow;
  {
    const std::size_t room = std::min(fresh.size, room_beside_overflow(cache));
    const segment_store::transit counted{cache.store, room};
    const overflow_mapper::mapped made = lock.unlocked([&] { return mapper.map(fresh.size, room); });
    fresh.base = made.base;
    fresh.host_bytes = made.host_bytes;
  }
  if (fresh.base == 0) return nullptr;
  const extent span = fresh.span();
  try {
    stream_heap& owner = overflow_heap_of(cache, wanted);
    const heap_lock locked{owner};
    owner.blocks().prepare_to_add();
    const block& item =
        owner.blocks().add(cache.store.insert(std::move(record)), 0, wanted.size(), wanted.alignment);
    cache.gauge.add(own_seat(), wanted.size());
    return item.pointer();
  } catch (...) {
    lock.unlocked([&] { cache.source->release(span, nullptr); });
    throw;
  }
}

/// See `block_cache::allocate_overflow`.
inline void* allocate_overflow(engine& cache, CUstream stream, std::size_t bytes, std::size_t alignment,
                               overflow_mapper& mapper) CUPOOL_UNLOCKED {
  const profiler_range range{"overflow"};
  const driver_scope scope{cache.source->service};
  request wanted{bytes, alignment, std::nullopt};
  if (stream != nullptr && !(scope.borrowed_context() && is_default_stream(stream)))
    wanted.stream = identify(stream);
  const bool shares = wanted.is_eager() && wanted.padded() <= largest_small_block;
  if (void* found = shares ? take_small_overflow(cache, wanted) : nullptr) return found;

  const waiting for_work = wanted.is_eager() ? waiting::allowed : waiting::forbidden;
  release_all_free(cache, for_work);
  if (void* found = shares ? take_small_overflow(cache, wanted) : nullptr) return found;
  const std::size_t room = [&] {
    const pool_guard guard{cache};
    return std::min(wanted.padded(), room_beside_overflow(cache));
  }();
  if (room != 0) {
    cache.others.sweep_ended(for_work);
    cache.others.make_way(room, wanted.is_eager() ? trim_depth::everything : trim_depth::finished);
  }
  return add_overflow_segment(cache, wanted, mapper);
}

/// Says whether it moved any of the host memory of the segment at `base`.
inline bool move_some_to_device(pool_lock& lock, std::uintptr_t base, overflow_mapper& mapper) CUPOOL_LOCKED {
  segment_store& store = lock.cache.store;
  segment* const item = store.containing(base);
  if (item == nullptr || item->host_bytes == 0) return false;
  const std::size_t room = std::min(item->host_bytes, room_beside_overflow(lock.cache));
  std::size_t moved = 0;
  {
    const segment_store::transit counted{store, room};
    const auto let_go = [](segment* kept) { --kept->export_count; };
    ++item->export_count;  // Another thread may free its blocks meanwhile.
    const std::unique_ptr<segment, decltype(let_go)> kept{item, let_go};
    moved = lock.unlocked(
        [&, address = item->base + item->counted_bytes()] { return mapper.move_to_device(address, room); });
  }
  store.note_move_to_device(*item, moved);
  return moved != 0;
}

/// See `block_cache::end_overflow`.
inline void end_overflow(engine& cache, overflow_mapper& mapper) CUPOOL_UNLOCKED {
  const driver_scope scope{cache.source->service};
  release_all_free(cache, waiting::forbidden);
  pool_lock lock{cache};
  std::vector<std::uintptr_t> bases;
  for (const auto& [base, item] : cache.store.all()) {
    if (item.host_bytes != 0) bases.push_back(base);
  }
  for (const std::uintptr_t base : bases) {
    while (move_some_to_device(lock, base, mapper)) {
    }
  }
}

}  // namespace detail
CUPOOL_END_NAMESPACE
