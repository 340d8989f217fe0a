// Statistics and snapshots.
#pragma once

#include <cupool/properties.hpp>
#include <cupool/snapshot.hpp>
#include "core/core.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline std::size_t live_bytes_on_host(cache_core& cache) noexcept CUPOOL_LOCKED {
  std::size_t bytes = 0;
  if (cache.store.host_bytes() == 0) return bytes;
  for (const auto& entry : cache.store.all()) {
    const segment& item = entry.second;
    if (item.host_bytes == 0) continue;
    const heap_lock lock{owner_of(item)};
    item.for_each_block([&](const block& piece) {
      if (piece.state == block::status::live) bytes += item.host_bytes_in({piece.address, piece.live_size()});
    });
  }
  return bytes;
}

/// Makes no driver call, so the reserved bytes are only those of the segments.
inline pool_statistics count_blocks(cache_core& cache) CUPOOL_UNLOCKED {
  pool_statistics result;
  const pool_guard guard{cache};
  for (stream_heap& item : cache.heaps.all()) {
    const hit_lock lock{item};  // Unlike a heap_lock, it leaves the stash alone.
    result.live_bytes += item.blocks().live_bytes();
    result.allocations += item.blocks().allocations();
  }
  result.reserved_bytes = cache.store.bytes() + cache.store.shared_bytes();
  result.host_bytes = live_bytes_on_host(cache);
  result.cached_bytes = result.reserved_bytes + result.host_bytes - result.live_bytes;
  result.driver_calls = cache.store.source_calls;
  for (const page_map* map : {cache.can.remapper, cache.can.scratch})
    result.driver_calls += map != nullptr ? map->calls() : 0;
  result.peak_reserved_bytes = std::max(cache.store.peak_bytes(), result.reserved_bytes);
  result.peak_live_bytes = std::max(cache.gauge.peak(), result.live_bytes);
  return result;
}

inline pool_statistics read_statistics(cache_core& cache) CUPOOL_UNLOCKED {
  pool_statistics result = count_blocks(cache);
  if (const std::optional<memory_source::reservation> reserved = cache.source->usage()) {
    result.reserved_bytes = reserved->bytes;
    result.peak_reserved_bytes = std::max(reserved->peak_bytes, reserved->bytes);
  }
  return result;
}

/// The start of the live block that has `pointer`, or null.
inline const void* live_block_around(cache_core& cache, const void* pointer) CUPOOL_UNLOCKED {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  const pool_guard guard{cache};
  segment* const parent = cache.store.containing(address);
  if (parent == nullptr) return nullptr;
  stream_heap& owner = owner_of(*parent);
  const heap_lock lock{owner};
  const block* const item = owner.blocks().find_live_around(*parent, address);
  return item != nullptr ? item->pointer() : nullptr;
}

/// Whether a block starts at `address` that is not free.
inline bool is_taken(cache_core& cache, std::uintptr_t address) CUPOOL_UNLOCKED {
  const pool_guard guard{cache};
  const segment* const parent = cache.store.containing(address);
  if (parent == nullptr) return false;
  const heap_lock lock{owner_of(*parent)};
  const block* const item = parent->find_block([&](const block& piece) { return piece.address >= address; });
  return item != nullptr && item->address == address && item->state != block::status::free;
}

/// Of those that are not a graph's.
inline std::size_t largest_free_block(cache_core& cache) CUPOOL_UNLOCKED {
  std::size_t largest = 0;
  const pool_guard guard{cache};
  for (stream_heap& item : cache.heaps.all()) {
    if (item.role == heap_role::lane) continue;
    const heap_lock lock{item};
    for (const segment& owned : item.segments()) {
      if (owned.free_bytes <= largest) continue;
      owned.for_each_block([&](const block& piece) {
        if (piece.state == block::status::free) largest = std::max(largest, piece.size);
      });
    }
  }
  return largest;
}

inline segment_info describe(const segment& item) CUPOOL_LOCKED {
  stream_heap& owner = owner_of(item);
  segment_info info{reinterpret_cast<void*>(item.base), item.size, segment_owner::none, nullptr, {}};
  if (owner.role == heap_role::synchronous) info.owner = segment_owner::synchronous;
  if (owner.role == heap_role::lane) info.owner = segment_owner::graph;
  if (owner.role == heap_role::stream) info.owner = segment_owner::stream;
  if (owner.role == heap_role::stream || owner.role == heap_role::lane) info.stream = owner.stream;

  // A live block's padding shows as free memory, joined to any that follows.
  const auto add = [&](std::uintptr_t address, std::size_t size, block_state state, block_tag tag) {
    if (state == block_state::free && !info.blocks.empty() && info.blocks.back().state == state) {
      info.blocks.back().size += size;
    } else {
      info.blocks.push_back({reinterpret_cast<void*>(address), size, state, info.stream,
                             std::string{label_of(tag)},
                             state == block_state::live ? item.host_bytes_in({address, size}) : 0});
    }
  };
  const heap_lock lock{owner};
  item.for_each_block([&](const block& piece) {
    const block_state state = piece.state == block::status::live   ? block_state::live
                              : piece.state == block::status::free ? block_state::free
                                                                   : block_state::pending;
    const std::size_t size = state == block_state::live ? piece.live_size() : piece.size;
    add(piece.address, size, state, state == block_state::live ? piece.tag : block_tag::none);
    if (size != piece.size) add(piece.address + size, piece.size - size, block_state::free, block_tag::none);
  });
  return info;
}

inline pool_snapshot take_snapshot(cache_core& cache) CUPOOL_UNLOCKED {
  pool_snapshot result;
  const pool_guard guard{cache};
  for (const auto& [base, item] : cache.store.all()) result.segments.push_back(describe(item));
  return result;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
