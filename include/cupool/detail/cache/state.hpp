// Everything that a pool's cache consists of. The headers beside this one each do one job on it.
#pragma once

#include <atomic>
#include <cupool/detail/cache/graph_set.hpp>
#include <cupool/detail/cache/heap_set.hpp>
#include <cupool/detail/cache/pool_mutex.hpp>
#include <cupool/detail/cache/segment_store.hpp>
#include <cupool/errors.hpp>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Something outside the cache that keeps its memory, such as a channel to another process.
struct reclaimer {
  virtual ~reclaimer() = default;

  /// Gives back what it can without waiting, and says whether more may follow soon. Runs with no lock held:
  /// on a miss, and with `urgent` on a trim and on exhaustion.
  virtual bool reclaim(bool urgent) noexcept = 0;
};

/// A stream given to `record_stream`, with the context that a default stream meant there.
struct recorded_stream {
  CUstream stream;
  context_ref context;
};

struct cache_state {
  explicit cache_state(int device) : home{device} {}

  CUmemoryPool native = nullptr;
  bool owns_native = false;
  home_context home;
  /// Reclaims what destroyed pools have left behind.
  void (*reclaim_elsewhere)(bool may_wait) noexcept = nullptr;
  std::atomic<bool> has_reclaimers{false};

  /// Guards all below. A hit does not take it. No driver call that can block runs under it: see `pool_lock`.
  alignas(64) pool_mutex mutex;
  segment_store store;
  alignas(64) heap_set heaps;
  graph_set graphs{heaps};
  /// Each entry counts as one hold on its block, which keeps the free off the fast path.
  std::unordered_map<block*, std::vector<recorded_stream>> recorded;
  /// The recorded streams that a free has watched, and whether another thread was seen to capture on them.
  std::unordered_map<CUstream, bool> contested;
  std::vector<std::weak_ptr<reclaimer>> reclaimers;
  std::shared_ptr<const std::function<bool(const out_of_memory&)>> out_of_memory_handler;
  std::vector<std::thread::id> in_handler;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
