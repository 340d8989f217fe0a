// Telling the cache that someone besides the owner uses a live block: another stream, or another process.
#pragma once

#include <algorithm>
#include <cupool/detail/cache/follow.hpp>
#include <cupool/snapshot.hpp>
#include <stdexcept>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Needs the pool's mutex. Calls `use` with the live block that contains the range, under its heap's lock.
template <class Use>
auto with_live_block(cache_state& cache, const void* pointer, std::size_t bytes, Use use) {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  if (segment* const home = cache.store.containing(address)) {
    stream_heap& owner = owner_of(*home);
    const heap_lock lock{owner};
    block* const item = owner.find_live_around(*home, address);
    if (item != nullptr && bytes <= item->address + item->live_size() - address) return use(*item);
  }
  throw std::invalid_argument{"cupool: " + (bytes > 1 ? std::to_string(bytes) + " bytes at " : "") +
                              readable_address(pointer) + " is not inside a live block of this pool"};
}

inline void record_use(cache_state& cache, const void* pointer, CUstream stream) {
  pool_lock lock{cache};
  const std::unique_ptr<block, void (*)(block*)> held{
      with_live_block(cache, pointer, 1, [](block& item) { return ++item.holds, &item; }),
      [](block* item) { heap_set::drop_hold(*item); }};
  stream_follower{lock, *held}.follow(stream, stream_follower::occasion::use);
}

inline void record_stream(cache_state& cache, const void* pointer, CUstream stream) {
  if (stream == CU_STREAM_PER_THREAD) {
    throw std::invalid_argument{
        "cupool: record_stream cannot take cudaStreamPerThread, which names another stream on the thread "
        "that frees: call record_use, or free the block on that stream"};
  }
  const context_ref context = stream == CU_STREAM_LEGACY ? current_context() : context_ref{};
  const std::lock_guard lock{cache.mutex};
  with_live_block(cache, pointer, 1, [&](block& item) {
    const auto [entry, is_new] = cache.recorded.try_emplace(&item);
    if (is_new) ++item.holds;
    std::vector<recorded_stream>& streams = entry->second;
    const auto same = [&](const recorded_stream& s) {
      return s.stream == stream && s.context.id == context.id;
    };
    if (std::none_of(streams.begin(), streams.end(), same)) streams.push_back({stream, context});
  });
}

/// Keeps a block from reuse, even after its free, and its segment from the driver.
struct loan {
  block* item;
  segment* home;
  std::uintptr_t segment_base;
  std::size_t segment_size;
  std::uint64_t segment_id;  ///< Never repeats within a pool.
};

inline loan lend(cache_state& cache, const void* pointer, std::size_t bytes) {
  const std::lock_guard lock{cache.mutex};
  return with_live_block(cache, pointer, bytes, [](block& item) {
    ++item.holds;
    return loan{&item, item.home, item.home->base, item.home->size, item.home->id};
  });
}

/// The borrower's work on the block must have ended.
inline void end_loan(cache_state& cache, const loan& ended) noexcept {
  if (!driver_usable()) return;
  const std::lock_guard lock{cache.mutex};
  heap_set::drop_hold(*ended.item);
}

/// Keeps the segment of a running loan from the driver, though not from reuse, until as many `drop_segment`.
inline void keep_segment(cache_state& cache, segment& home) noexcept {
  const std::lock_guard lock{cache.mutex};
  ++home.keeps;
}

inline void drop_segment(cache_state& cache, segment& home) noexcept {
  if (!driver_usable()) return;
  const std::lock_guard lock{cache.mutex};
  --home.keeps;
}

inline void add_reclaimer(cache_state& cache, std::weak_ptr<reclaimer> added) {
  const std::lock_guard lock{cache.mutex};
  auto& all = cache.reclaimers;
  all.erase(std::remove_if(all.begin(), all.end(), [](const auto& entry) { return entry.expired(); }),
            all.end());
  all.push_back(std::move(added));
  cache.has_reclaimers = true;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
