// The steps from a miss to `out_of_memory`.
//
// Exhaustion first asks whether the request could fit at all, beside the live blocks of this pool and, on a
// full card, of its neighbours. If so, it searches every heap, tries the margin, takes the neighbours'
// finished memory, waits for fences, for the whole device and for other processes, and trims the neighbours.
// The user's handler comes last. A request that may not wait ends after the neighbours' finished memory.
#pragma once

#include "../base/surroundings.hpp"
#include "core/wait.hpp"
#include "engine.hpp"
#include "inspect.hpp"
#include "limit.hpp"
#include "supply/supply.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Makes now what could later block behind another thread's backlog, and gives the source its initial size.
inline void warm_up(engine& cache) CUPOOL_UNLOCKED {
  service_context& service = cache.source->service;
  const driver_scope scope{service};
  const context_ref context = context_ref::of(service.context());
  service.stream();
  if (cache.cuts_runs) cache.tokens.open();
  pool_lock lock{cache};
  lock.events_of(context);
  const std::size_t bytes = cache.settings.initial_size;
  if (bytes == 0) return;
  const profiler_range range{"grow"};
  if (!cache.supplies->reserve(lock, bytes)) throw out_of_memory{bytes, 0, 0, 0};
}

/// The steps for a request that did not fit in the limit, or in the machine.
class exhaustion {
 public:
  exhaustion(engine& cache, const request& wanted) noexcept
      : cache_{cache}, wanted_{wanted}, may_wait_{wanted.is_eager() ? wanted.may_wait : waiting::forbidden} {}

  void* run() CUPOOL_UNLOCKED {
    const profiler_range range{"reclaim"};
    const bool has_hope = !is_hopeless();
    if (void* found = has_hope ? search_at_once() : nullptr) return found;
    if (wanted_.may_wait == waiting::forbidden)
      return has_hope ? take_from_neighbours(trim_depth::at_once) : nullptr;

    cache_.reclaimers.await(reclaimer::occasion::released_pages);
    cache_.reclaimers.run(reclaimer::occasion::exhaustion_or_trim);
    if (is_hopeless()) return nullptr;
    cache_.others.sweep_ended(waiting::forbidden);
    if (void* found = search()) return found;
    if (void* found = take_from_neighbours(trim_depth::finished)) return found;
    if (void* found = wait_for_streams()) return found;
    if (void* found = wait_for_others()) return found;
    if (void* found = wait_for_streams()) return found;
    if (is_hopeless()) return nullptr;
    if (is_machine_full()) cache_.others.sweep_ended(may_wait_);
    void* const found = search();
    return found != nullptr
               ? found
               : take_from_neighbours(wanted_.is_eager() ? trim_depth::everything : trim_depth::finished);
  }

 private:
  void* search_with(pool_lock& lock) CUPOOL_LOCKED {
    const live_meter::admission admitted{cache_.meter, wanted_.size()};
    if (!admitted) return nullptr;
    attempt current{lock, wanted_};
    void* const found = search_everywhere(current, *cache_.supplies);
    if (found != nullptr) admitted.make_live();
    return found;
  }

  void* search_at_once() CUPOOL_UNLOCKED {
    {
      pool_lock lock{cache_, waiting::forbidden};
      if (void* found = search_with(lock)) return found;
    }
    if (!may_take_margin()) return nullptr;
    pool_lock lock{cache_, waiting::forbidden};
    const live_meter::open_margin margin{cache_.meter};
    return search_with(lock);
  }

  /// Only releasing plain allocations can make a search itself wait.
  void* search() CUPOOL_UNLOCKED {
    if (void* found = search_at_once()) return found;
    if (cache_.can.releases_in_order || wanted_.may_wait == waiting::forbidden) return nullptr;
    pool_lock lock{cache_};
    return search_with(lock);
  }

  /// The margin stands in for memory that only a wait would bring back. A graph would keep it, and a loose
  /// heap's memory does not finish by itself, so with those the pool would stay metered.
  [[nodiscard]] bool may_take_margin() const CUPOOL_UNLOCKED {
    {
      const pool_guard guard{cache_};
      if (cache_.store.limit() == SIZE_MAX || !cache_.settings.caching || !wanted_.is_eager() ||
          cache_.heaps.has_loose_frees())
        return false;
      if (!cache_.can.releases_in_order && cache_.supplies->keeps_memory()) return true;
    }
    return find_pending_work(cache_, wanted_memory::any_free_block).any();
  }

  [[nodiscard]] std::uint64_t refused_mappings() const CUPOOL_UNLOCKED {
    const pool_guard guard{cache_};
    return cache_.store.refused_mappings;
  }

  /// Pages that move need no room, so the limit can have too little for the request and still not be in the
  /// way.
  [[nodiscard]] bool is_machine_full() const CUPOOL_UNLOCKED {
    return has_room_for(cache_, wanted_.padded()) || refused_mappings() != refused_before_;
  }

  /// Whether live blocks alone are in the way, so that no wait helps, and the cache may as well stay.
  [[nodiscard]] bool is_hopeless() const CUPOOL_UNLOCKED {
    return !could_ever_fit(cache_, wanted_.size()) ||
           (is_machine_full() && !cache_.others.could_make_room(wanted_.size()));
  }

  void* take_from_neighbours(trim_depth depth) CUPOOL_UNLOCKED {
    if (!is_machine_full()) return nullptr;
    return cache_.others.make_way(wanted_.padded(), depth) ? search() : nullptr;
  }

  /// Waits for the streams that keep freed memory, and for the whole device only if nothing else helps.
  void* wait_for_streams() CUPOOL_UNLOCKED {
    bool others_may_have_frees = cache_.can.has_other_users;
    for (int round = 0; round < most_exhaustion_rounds && !is_hopeless(); ++round) {
      if (round != 0) retire_restamping_heaps(cache_);
      pending_work work = find_pending_work(cache_, wanted_memory::any_free_block);
      // Fences get two rounds: one as the heaps are, and one after the busy ones were retired.
      if (may_wait_ == waiting::allowed && (work.unfenced || others_may_have_frees) &&
          (work.fenced.empty() || round >= 2) && wait_for_device_between_captures(cache_)) {
        others_may_have_frees = false;
      } else if (work.fenced.empty()) {
        break;
      }
      do {
        if (!work.fenced.empty()) wait_for_progress(cache_, work.fenced);
        if (void* found = search()) return found;
      } while (!work.fenced.empty());
    }
    return nullptr;
  }

  /// For other processes, for the calls to the source that other threads have begun, and for graphs to end.
  void* wait_for_others() CUPOOL_UNLOCKED {
    const auto transits = [&] {
      const pool_guard guard{cache_};
      return cache_.store.transits_begun();
    }();
    const auto may_bring_room = [&](int pauses) {
      const pool_guard guard{cache_};
      return cache_.store.transits_ended() < transits ||
             (!cache_.graphs.empty() && pauses < pauses_for_graphs);
    };
    for (int pauses = 0; pauses < pauses_for_others; ++pauses) {
      if (!cache_.reclaimers.run(reclaimer::occasion::exhaustion_or_trim) && !may_bring_room(pauses)) break;
      if (void* found = pauses % pauses_between_searches == 0 ? search() : nullptr) return found;
      pause_for_gpu();
    }
    return search();
  }

  engine& cache_;
  const request& wanted_;
  const waiting may_wait_;  ///< For the whole device.
  const std::uint64_t refused_before_ = refused_mappings();
};

enum class when_exhausted { give_up, reclaim };

/// A null `stream` asks for memory that is usable at once.
inline void* allocate_or_null(engine& cache, CUstream stream, std::size_t bytes, std::size_t alignment,
                              waiting for_work,
                              when_exhausted then = when_exhausted::reclaim) CUPOOL_UNLOCKED {
  CUPOOL_ASSERT(bytes != 0 && alignment != 0 && (alignment & (alignment - 1)) == 0);
  if (bytes > largest_request || alignment > largest_request) return nullptr;
  watch_exit_and_fork();
  const driver_scope scope{cache.source->service};
  request wanted{bytes, alignment, std::nullopt, for_work};
  if (stream != nullptr && !(scope.borrowed_context() && is_default_stream(stream)))
    wanted.stream = identify(stream);
  cache.reclaimers.run(reclaimer::occasion::miss);
  {
    pool_lock lock{cache, for_work};
    shed_excess_now_and_then(cache, lock);
    // Before it refuses a request, the driver's pool takes the whole card, and waits for it.
    const bool is_record = wanted.size() > std::max(cache.store.peak_bytes(), driver_chunk);
    if (is_record && !lock.unlocked([&] { return cache.others.could_make_room(wanted.size()); }))
      return nullptr;
    if (const live_meter::admission admitted{cache.meter, wanted.size()}) {
      attempt current{lock, wanted};
      if (void* found = find_or_grow(current, *cache.supplies)) return admitted.make_live(), found;
    }
  }
  return then == when_exhausted::reclaim ? exhaustion{cache, wanted}.run() : nullptr;
}

/// Memory that is charged to the pool counts as live.
inline out_of_memory describe_shortage(cache_core& cache, CUstream stream,
                                       std::size_t bytes) CUPOOL_UNLOCKED {
  const pool_statistics now = read_statistics(cache);
  const auto [capacity, charged, in_cache] = read_limit(cache);
  return out_of_memory{bytes,
                       now.live_bytes + charged,
                       now.cached_bytes,
                       now.reserved_bytes + charged,
                       capacity == SIZE_MAX ? 0 : capacity,
                       largest_free_block(cache),
                       stream};
}

inline void* allocate_or_throw(engine& cache, CUstream stream, std::size_t bytes,
                               std::size_t alignment) CUPOOL_UNLOCKED {
  for (;;) {
    if (void* found = allocate_or_null(cache, stream, bytes, alignment, waiting::allowed)) return found;
    const out_of_memory error = describe_shortage(cache, stream, bytes);
    if (!cache.handler.ask_for_room(error)) throw out_of_memory{error};
  }
}

}  // namespace detail
CUPOOL_END_NAMESPACE
