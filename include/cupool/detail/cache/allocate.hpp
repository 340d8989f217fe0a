// Allocation: the hit, and the steps from a miss to `out_of_memory`.
#pragma once

#include <cupool/detail/cache/inspect.hpp>
#include <cupool/detail/cache/supply.hpp>
#include <cupool/detail/cache/wait.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline bool could_ever_fit(cache_state& cache, const request& wanted) {
  const std::size_t capacity = cache.store.rules.capacity;
  return capacity == SIZE_MAX || count_blocks(cache).live_bytes + wanted.size() <= capacity;
}

/// Waits for the streams that hold freed memory, and for the whole device only if nothing else helps.
inline void* wait_for_memory(cache_state& cache, const request& wanted) {
  const bool may_wait_for_all = !wanted.stream || wanted.stream->ordinary();
  bool others_may_have_frees = !cache.owns_native;
  // Other threads go on allocating and freeing, so there may never be a moment with nothing pending.
  for (int round = 0; round < 16; ++round) {
    if (round >= 1) freeze_busy_heaps(cache);
    pending_work work = find_pending_work(cache, wanted_memory::any_free_block);
    if (may_wait_for_all && (work.unfenced || others_may_have_frees) && (work.fenced.empty() || round >= 2)) {
      wait_for_everything(cache);
      others_may_have_frees = false;
    } else if (work.fenced.empty()) {
      break;
    }
    do {
      if (!work.fenced.empty()) wait_for_progress(cache, work.fenced);
      if (void* found = supply{cache, wanted}.pressed()) return found;
    } while (!work.fenced.empty());
  }
  std::unique_lock lock{cache.mutex};
  const bool driver_refused = wanted.padded() <= cache.store.room();
  lock.unlock();
  cache.reclaim_elsewhere(may_wait_for_all && driver_refused);
  return supply{cache, wanted}.pressed();
}

/// Whether a segment that another thread is getting or returning, or the end of a graph, may yet bring room.
inline bool worth_a_pause(cache_state& cache, int pauses) {
  const std::lock_guard lock{cache.mutex};
  return cache.store.is_changing() || (!cache.graphs.empty() && pauses < patience_with_graphs);
}

inline void* allocate_under_pressure(cache_state& cache, const request& wanted) {
  const profiler_range range{"reclaim"};
  run_reclaimers(cache, true);
  cache.reclaim_elsewhere(false);
  if (void* found = supply{cache, wanted}.pressed()) return found;
  if (!could_ever_fit(cache, wanted)) return nullptr;
  if (void* found = wait_for_memory(cache, wanted)) return found;

  for (int pauses = 0; pauses < patience_with_importers; ++pauses) {
    const bool more = run_reclaimers(cache, true) || worth_a_pause(cache, pauses);
    if (pauses % 16 == 0 || !more) {
      if (void* found = supply{cache, wanted}.pressed()) return found;
    }
    if (!more) break;
    driver().pause();
  }
  return wait_for_memory(cache, wanted);
}

/// A null `stream` asks for memory that is usable at once.
inline void* try_allocate(cache_state& cache, CUstream stream, std::size_t bytes, std::size_t alignment) {
  if (bytes > largest_request || alignment > largest_request) return nullptr;
  watch_exit_and_fork();
  const driver_scope scope{cache.home};
  request wanted{bytes, alignment, std::nullopt};
  if (stream != nullptr && !(scope.borrowed_context() && is_default_stream(stream))) {
    wanted.stream = identify(stream);
  }
  run_reclaimers(cache, false);
  if (void* found = supply{cache, wanted}.ordinary()) return found;
  return allocate_under_pressure(cache, wanted);
}

/// Whether the user's handler wants another try. Its own allocations from this pool fail without calling it
/// again; other pools call theirs.
inline bool ask_for_room(cache_state& cache, const out_of_memory& error) {
  std::vector<std::thread::id>& threads = cache.in_handler;
  const auto this_thread = [&] {
    return std::find(threads.begin(), threads.end(), std::this_thread::get_id());
  };
  std::unique_lock lock{cache.mutex};
  if (cache.out_of_memory_handler == nullptr || this_thread() != threads.end()) return false;
  threads.push_back(std::this_thread::get_id());
  const auto handler = cache.out_of_memory_handler;
  lock.unlock();

  const auto leave = [&](cache_state* left) {
    const std::lock_guard again{left->mutex};
    threads.erase(this_thread());
  };
  const std::unique_ptr<cache_state, decltype(leave)> on_exit{&cache, leave};
  return (*handler)(error);
}

CUPOOL_NOINLINE inline void* allocate_on_miss(cache_state& cache, CUstream stream, std::size_t bytes,
                                              std::size_t alignment) {
  for (;;) {
    if (void* found = try_allocate(cache, stream, bytes, alignment)) return found;
    const pool_statistics now = read_statistics(cache);
    const std::size_t capacity = cache.store.rules.capacity;
    const out_of_memory error{bytes, now.live_bytes, now.cached_bytes, now.reserved_bytes,
                              capacity == SIZE_MAX ? 0 : capacity};
    if (!ask_for_room(cache, error)) throw out_of_memory{error};
  }
}

/// Needs the heap's lock. Null on a miss.
CUPOOL_INLINE void* take_cached(stream_heap& from, std::size_t bytes, std::size_t alignment) {
  const std::size_t size = round_up(bytes, granule);
  const block* const found =
      CUPOOL_LIKELY(alignment <= granule) ? from.take(size) : from.take(size, alignment);
  return found != nullptr ? reinterpret_cast<void*>(found->address) : nullptr;
}

/// The hit, or null. Size and alignment are at most `largest_request`; a null `stream` means synchronous.
CUPOOL_INLINE void* allocate_cached(cache_state& cache, CUstream stream, std::size_t bytes,
                                    std::size_t alignment) {
  stream_heap* from = &cache.heaps.host();
  unsigned long long id = stream_heap::nobody;
  if (stream != nullptr) {
    if (CUPOOL_UNLIKELY(!surely_not_capturing(stream))) return nullptr;
    if (CUPOOL_UNLIKELY(driver().stream_id(stream, &id) != CUDA_SUCCESS)) return nullptr;
    from = cache.heaps.directory().find(heap_directory::key_of(stream, id));
    if (CUPOOL_UNLIKELY(from == nullptr)) return nullptr;
  }
  const std::lock_guard lock{from->lock};
  return CUPOOL_LIKELY(from->stream_id == id) ? take_cached(*from, bytes, alignment) : nullptr;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
