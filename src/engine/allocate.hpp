// The steps from a miss to `out_of_memory`.
#pragma once

#include "../base/surroundings.hpp"
#include "borrow.hpp"
#include "context_fence.hpp"
#include "inspect.hpp"
#include "limit.hpp"
#include "supply.hpp"
#include "wait.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Makes now what could later block behind another thread's backlog, and gives the source its initial size.
inline void warm_up(cache_state& cache) CUPOOL_UNLOCKED {
  memory_source& source = *cache.source;
  const driver_scope scope{source.service};
  const context_ref context = context_ref::of(source.service.context());
  source.service.stream();
  pool_lock lock{cache};
  lock.events_of(context);
  const std::size_t bytes = cache.settings.initial_size;
  if (bytes == 0) return;
  const profiler_range range{"grow"};
  const bool reserved = cache.pages != nullptr   ? reserve_pages(lock, bytes)
                        : cache.plain != nullptr ? reserve_plain(lock, bytes)
                                                 : lock.unlocked([&] { return source.reserve(bytes); });
  if (!reserved) throw out_of_memory{bytes, 0, 0, 0};
  if (cache.runs == nullptr) cache.store.source_calls += 2;
}

inline void* first_try(cache_state& cache, const request& wanted) CUPOOL_UNLOCKED {
  pool_lock lock{cache};
  attempt current{lock, wanted};
  // Without runs, a loose heap can give the source nothing back before a context fence.
  if (cache.runs == nullptr && is_worth_a_context_fence(cache, nullptr)) fence_contexts_in(current);
  if (!bypasses_cache(current)) return supply{current}.find_or_grow();
  collect_some(lock);
  current.flush();  // What is going back makes room.
  return allocate_uncached(current);
}

inline void* search_everywhere(cache_state& cache, const request& wanted) CUPOOL_UNLOCKED {
  pool_lock lock{cache};
  attempt current{lock, wanted};
  return supply{current}.search_everywhere();
}

inline bool could_ever_fit(cache_state& cache, const request& wanted) CUPOOL_UNLOCKED {
  const auto [capacity, charged] = read_limit(cache);
  return capacity == SIZE_MAX || count_blocks(cache).live_bytes + charged + wanted.size() <= capacity;
}

inline bool fits_capacity_now(cache_state& cache, const request& wanted) CUPOOL_UNLOCKED {
  const pool_guard guard{cache};
  return wanted.padded() <= cache.store.room();
}

/// Waits for the streams that keep freed memory, and for the whole device only if nothing else helps.
inline void* wait_for_memory(cache_state& cache, const request& wanted) CUPOOL_UNLOCKED {
  const bool may_wait_for_device = !wanted.stream || wanted.stream->eager();
  bool others_may_have_frees = cache.source->has_other_users();
  for (int round = 0; round < most_exhaustion_rounds; ++round) {
    if (round >= first_round_to_retire) retire_restamping_heaps(cache);
    pending_work work = find_pending_work(cache, wanted_memory::any_free_block);
    if (may_wait_for_device && (work.unfenced || others_may_have_frees) &&
        (work.fenced.empty() || round >= first_round_to_wait_for_device) &&
        wait_for_device_between_captures(cache)) {
      others_may_have_frees = false;
    } else if (work.fenced.empty()) {
      break;
    }
    do {
      if (!work.fenced.empty()) wait_for_progress(cache, work.fenced);
      if (void* found = search_everywhere(cache, wanted)) return found;
    } while (!work.fenced.empty());
  }
  const bool machine_is_full = fits_capacity_now(cache, wanted);
  cache.reclaim_ended_pools(may_wait_for_device && machine_is_full ? waiting::allowed : waiting::forbidden);
  return search_everywhere(cache, wanted);
}

/// Whether a segment that another thread is getting or returning, or the end of a graph, may yet bring room.
inline bool worth_a_pause(cache_state& cache, int pauses) CUPOOL_UNLOCKED {
  const pool_guard guard{cache};
  return cache.store.has_transit() || (!cache.graphs.empty() && pauses < pauses_for_graphs);
}

inline void* allocate_under_pressure(cache_state& cache, const request& wanted) CUPOOL_UNLOCKED {
  const profiler_range range{"reclaim"};
  run_reclaimers(cache, reclaimer::occasion::exhaustion_or_trim);
  cache.reclaim_ended_pools(waiting::forbidden);
  if (void* found = search_everywhere(cache, wanted)) return found;
  if (!could_ever_fit(cache, wanted)) return nullptr;
  if (void* found = wait_for_memory(cache, wanted)) return found;

  for (int pauses = 0; pauses < pauses_for_others; ++pauses) {
    const bool more =
        run_reclaimers(cache, reclaimer::occasion::exhaustion_or_trim) || worth_a_pause(cache, pauses);
    if (pauses % pauses_between_searches == 0 || !more) {
      if (void* found = search_everywhere(cache, wanted)) return found;
    }
    if (!more) break;
    pause_for_gpu();
  }
  return wait_for_memory(cache, wanted);
}

/// A null `stream` asks for memory that is usable at once.
inline void* allocate_or_null(cache_state& cache, CUstream stream, std::size_t bytes,
                              std::size_t alignment) CUPOOL_UNLOCKED {
  CUPOOL_ASSERT(bytes != 0 && alignment != 0 && (alignment & (alignment - 1)) == 0);
  if (bytes > largest_request || alignment > largest_request) return nullptr;
  watch_exit_and_fork();
  const driver_scope scope{cache.source->service};
  request wanted{bytes, alignment, std::nullopt};
  if (stream != nullptr && !(scope.borrowed_context() && is_default_stream(stream)))
    wanted.stream = identify(stream);
  run_reclaimers(cache, reclaimer::occasion::miss);
  if (void* found = first_try(cache, wanted)) return found;
  return allocate_under_pressure(cache, wanted);
}

/// Whether the user's handler wants another try. Its own allocations from this pool fail without calling it
/// again; other pools call theirs.
inline bool ask_for_room(cache_state& cache, const out_of_memory& error) CUPOOL_UNLOCKED {
  const std::thread::id self = std::this_thread::get_id();
  std::shared_ptr<const out_of_memory_handler> handler;
  {
    const pool_guard guard{cache};
    if (cache.handler == nullptr || std::count(cache.in_handler.begin(), cache.in_handler.end(), self) != 0)
      return false;
    cache.in_handler.push_back(self);
    handler = cache.handler;
  }
  const auto leave = [self](cache_state* left) {
    const pool_guard guard{*left};
    left->in_handler.erase(std::find(left->in_handler.begin(), left->in_handler.end(), self));
  };
  const std::unique_ptr<cache_state, decltype(leave)> on_exit{&cache, leave};
  return (*handler)(error);
}

/// Memory that is charged to the pool counts as live.
inline out_of_memory describe_shortage(cache_state& cache, std::size_t bytes) CUPOOL_UNLOCKED {
  const pool_statistics now = read_statistics(cache);
  const auto [capacity, charged] = read_limit(cache);
  return out_of_memory{bytes,
                       now.live_bytes + charged,
                       now.cached_bytes,
                       now.reserved_bytes + charged,
                       capacity == SIZE_MAX ? 0 : capacity,
                       largest_free_block(cache)};
}

inline void* allocate_or_throw(cache_state& cache, CUstream stream, std::size_t bytes,
                               std::size_t alignment) CUPOOL_UNLOCKED {
  for (;;) {
    if (void* found = allocate_or_null(cache, stream, bytes, alignment)) {
      cache.gauge.add(own_seat(), round_up(bytes, granule));
      return found;
    }
    const out_of_memory error = describe_shortage(cache, bytes);
    if (!ask_for_room(cache, error)) throw out_of_memory{error};
  }
}

}  // namespace detail
CUPOOL_END_NAMESPACE
