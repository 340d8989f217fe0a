// Those who use a live block besides its owner: another stream, or another process.
#pragma once

#include <algorithm>
#include <cupool/detail/base/text.hpp>
#include <stdexcept>

#include "follow.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Adds a hold to the live block that contains the range.
inline block& hold_live_block(cache_state& cache, const void* pointer, std::size_t bytes) CUPOOL_LOCKED {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  if (segment* const parent = cache.store.containing(address)) {
    stream_heap& owner = owner_of(*parent);
    const heap_lock lock{owner};
    block* const item = owner.blocks().find_live_around(*parent, address);
    if (item != nullptr && bytes <= item->address + item->live_size() - address) {
      add_hold(*item);
      return *item;
    }
  }
  throw std::invalid_argument{"cupool: " + (bytes > 1 ? std::to_string(bytes) + " bytes at " : "") +
                              readable_address(pointer) + " is not inside a live block of this pool"};
}

/// A hold on the live block around a pointer, for a scope inside one that has the pool's mutex.
class scoped_hold {
 public:
  block& item;

  scoped_hold(cache_state& cache, const void* pointer) CUPOOL_LOCKED
      : item{hold_live_block(cache, pointer, 1)} {}
  scoped_hold(const scoped_hold&) = delete;
  scoped_hold& operator=(const scoped_hold&) = delete;
  ~scoped_hold() { drop_hold(item); }
};

inline void record_use(cache_state& cache, const void* pointer, CUstream stream) CUPOOL_UNLOCKED {
  pool_lock lock{cache};
  const scoped_hold held{cache, pointer};
  stream_follower{lock, held.item}.follow(stream);
}

inline void record_stream(cache_state& cache, const void* pointer, CUstream stream) CUPOOL_UNLOCKED {
  if (stream == CU_STREAM_PER_THREAD) {
    throw std::invalid_argument{
        "cupool: record_stream cannot take cudaStreamPerThread, which names another stream on the thread "
        "that frees: call record_use, or free the block on that stream"};
  }
  const context_ref context = stream == CU_STREAM_LEGACY ? current_context() : context_ref{};
  const pool_guard guard{cache};
  const scoped_hold held{cache, pointer};
  const auto [entry, is_new] = cache.recorded.try_emplace(&held.item);
  if (is_new) add_hold(held.item);
  std::vector<recorded_stream>& streams = entry->second;
  const auto same = [&](const recorded_stream& s) {
    return s.stream == stream && s.context.id == context.id;
  };
  if (std::none_of(streams.begin(), streams.end(), same)) streams.push_back({stream, context});
}

inline void add_reclaimer(cache_state& cache, std::weak_ptr<reclaimer> added) CUPOOL_UNLOCKED {
  const pool_guard guard{cache};
  auto& all = cache.reclaimers;
  all.erase(std::remove_if(all.begin(), all.end(), [](const auto& entry) { return entry.expired(); }),
            all.end());
  all.push_back(std::move(added));
  cache.has_reclaimers = true;
}

/// Says whether more may come back soon.
inline bool run_reclaimers(cache_state& cache, reclaimer::occasion why) CUPOOL_UNLOCKED {
  if (!cache.has_reclaimers.load(std::memory_order_acquire)) return false;
  std::vector<std::weak_ptr<reclaimer>> reclaimers;
  {
    const pool_guard guard{cache};
    reclaimers = cache.reclaimers;
  }
  bool more = false;
  for (const std::weak_ptr<reclaimer>& entry : reclaimers) {
    if (const std::shared_ptr<reclaimer> target = entry.lock()) more = target->reclaim(why) || more;
  }
  return more;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
