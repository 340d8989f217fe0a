// The streams given to `record_stream`, which a block follows at its free.
#pragma once

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <unordered_map>
#include <vector>

#include "../../order/contest.hpp"
#include "borrow.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class recorded_streams {
 public:
  /// With the context that a default stream meant when it was recorded.
  struct entry {
    CUstream stream;
    context_ref context;
  };

  void record(cache_core& cache, const void* pointer, CUstream stream) CUPOOL_UNLOCKED {
    if (stream == CU_STREAM_PER_THREAD) {
      throw std::invalid_argument{
          "cupool: record_stream cannot take cudaStreamPerThread, which names another stream on the thread "
          "that frees: call record_use, or free the block on that stream"};
    }
    const context_ref context = stream == CU_STREAM_LEGACY ? current_context() : context_ref{};
    const pool_guard guard{cache};
    const scoped_hold held{cache, pointer};
    const auto [found, is_new] = blocks_.try_emplace(&held.item);
    if (is_new) add_hold(held.item);
    std::vector<entry>& streams = found->second;
    const auto same = [&](const entry& s) { return s.stream == stream && s.context.id == context.id; };
    if (std::none_of(streams.begin(), streams.end(), same)) streams.push_back({stream, context});
  }

  /// For a block that is being freed: calls `visit` with each of its streams, and forgets them.
  template <class Visit>
  void take(block& item, Visit visit) noexcept CUPOOL_LOCKED {
    if (blocks_.empty()) return;
    const auto found = blocks_.extract(&item);
    if (found.empty()) return;
    for (const entry& other : found.mapped()) visit(other);
    drop_hold(item);
  }

  /// Whether another thread begins and ends captures on it. Releases the mutex if it has to watch the stream.
  bool is_contested(pool_lock& lock, CUstream stream, bool freed_in_capture) CUPOOL_LOCKED {
    // After such a wait, the handles may have passed to other streams.
    const std::uint64_t waits = lock.cache.heaps.waits_for_device();
    if (std::exchange(waits_seen_, waits) != waits) contested_.forget_all();
    if (const std::optional<bool> known = contested_.verdict(stream, freed_in_capture)) return *known;
    const bool changed = lock.unlocked([&] { return captures_change_on(stream); });
    return contested_.note(stream, changed);
  }

  template <class Visit>
  void for_each_hold(Visit visit) const CUPOOL_LOCKED {
    for (const auto& [item, streams] : blocks_) visit(*item);
  }

 private:
  std::unordered_map<block*, std::vector<entry>> blocks_
      CUPOOL_POOL_GUARDED;  ///< Each has one hold on its block.
  contested_streams contested_ CUPOOL_POOL_GUARDED;
  std::uint64_t waits_seen_ CUPOOL_POOL_GUARDED = 0;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
