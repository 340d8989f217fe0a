// A pool's sleep and overflow: what they check, wait for and ask of its cache.
#pragma once

#include "../backing/memory_source.hpp"
#include "../driver/capture_gate.hpp"
#include "../driver/profiler.hpp"
#include "overflow_pages.hpp"
#include "sleeper.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Thread-safe. For a pool whose source has a remapper.
class host_side {
 public:
  overflow_pages overflow;

  /// While `is_asleep` is set, the pool refuses requests.
  host_side(block_cache& cache, neighbours& others, std::atomic<bool>& is_asleep)
      : overflow{*cache.source().can().remapper, cache.source().service},
        cache_{cache},
        service_{cache.source().service},
        others_{others},
        is_asleep_{is_asleep},
        own_{maps()} {}

  [[nodiscard]] bool keeps_contents() const noexcept { return own_.keeps_contents(); }

  /// For a request that has thrown. Null if overflow cannot serve it either.
  void* allocate(CUstream stream, std::size_t bytes, std::size_t alignment) CUPOOL_UNLOCKED {
    const std::size_t most = overflow.most_bytes;
    const std::size_t on_device = std::min(cache_.capacity(), cache_.source().can().most_bytes);
    if (most == 0 || bytes > largest_request || alignment > largest_request ||
        saturating_minus(bytes, on_device) > most)
      return nullptr;
    return cache_.allocate_overflow(stream, bytes, alignment, overflow);
  }

  void sleep(const sleepers& who, contents what) CUPOOL_UNLOCKED {
    const profiler_range range{"sleep"};
    const turn own_turn{*this, "sleep"};
    if (who.has_pool) is_asleep_ = true;
    wait_for_device("sleep");
    cache_.await_reclaimers(reclaimer::occasion::exhaustion_or_trim);
    cache_.await_reclaimers(reclaimer::occasion::released_pages);
    if (who.has_pool) release_idle_memory();
    {
      const context_scope scope{service_.context()};
      const std::vector<sleeper*> members = members_of(who);
      sleeper_group group{service_.device(), members};
      if (!group.try_seal())
        refuse("sleep", "another process has some of this memory: it must let go of that first");
      group.sleep(what);
    }
    cache_.await_reclaimers(reclaimer::occasion::released_pages);
  }

  void wake(const sleepers& who, backups afterwards) CUPOOL_UNLOCKED {
    const profiler_range range{"wake"};
    const turn own_turn{*this, "wake"};
    restore(members_of(who), afterwards);
    if (!who.has_pool || !cache_.has_overflow()) return;
    wait_for_device("wake");
    others_.make_way(cache_.statistics().host_bytes, trim_depth::everything);
    const auto release = [](overflow_pages* pages) { pages->trim(); };
    const std::unique_ptr<overflow_pages, decltype(release)> at_return{&overflow, release};
    cache_.end_overflow(overflow);
  }

 private:
  /// One sleep or wake at a time, and no announced capture meanwhile.
  class turn {
   public:
    turn(host_side& pool, const char* action) CUPOOL_UNLOCKED : pool_{pool},
                                                                lock_{pool.mutex_},
                                                                scope_{pool.service_} {
      // The legacy stream tells of a blocking stream's capture, and that does no harm.
      if (!pass_ || is_capturing(CU_STREAM_LEGACY) == true)
        refuse(action, "a graph capture is open: end it first");
    }
    turn(const turn&) = delete;
    turn& operator=(const turn&) = delete;
    ~turn() { pool_.is_asleep_ = pool_.own_.is_asleep(); }

   private:
    host_side& pool_;
    const std::lock_guard<std::mutex> lock_;
    const driver_scope scope_;
    const between_captures pass_;
  };

  [[nodiscard]] std::vector<page_map*> maps() const {
    const memory_source::abilities& can = cache_.source().can();
    return can.scratch != nullptr ? std::vector{can.remapper, can.scratch} : std::vector{can.remapper};
  }

  std::vector<sleeper*> members_of(const sleepers& who) {
    std::vector<sleeper*> members = who.others;
    if (who.has_pool) members.push_back(&own_);
    return members;
  }

  /// The driver does not list the open captures, so the wait is the first to meet most of them.
  void wait_for_device(const char* action) CUPOOL_UNLOCKED try {
    cache_.wait_for_device();
  } catch (const cuda_error& error) {
    if (error.code() != cudaErrorStreamCaptureUnsupported) throw;
    refuse(action,
           "a graph capture is open, which the wait for the device has now invalidated: end it first");
  }

  /// Throws if what is left is not all on pages.
  void release_idle_memory() CUPOOL_UNLOCKED {
    cache_.trim_to(0, trim_depth::everything);
    overflow.trim();
    const std::vector<page_map*> all = maps();
    for (const segment_info& segment : cache_.snapshot().segments) {
      const auto has_it = [&](const page_map* map) {
        return map->page_at(reinterpret_cast<std::uintptr_t>(segment.address)).size != 0;
      };
      if (std::none_of(all.begin(), all.end(), has_it) && cache_.spans(segment.address))
        refuse("sleep",
               "the blocks beyond release_threshold are not on pages: free them, or set no threshold");
    }
  }

  void restore(const std::vector<sleeper*>& members, backups afterwards) CUPOOL_UNLOCKED {
    const context_scope scope{service_.context()};
    const std::size_t missing = sleeper_group{service_.device(), members}.missing_bytes();
    // Without the question, a wake would copy all that fits, and then undo that.
    const bool has_room =
        missing + page_tables <= read_device_memory().free || missing == 0 || make_room(missing);
    if (has_room && sleeper_group{service_.device(), members}.try_wake(afterwards)) return;
    throw out_of_memory{missing, full_memory{"wake", "the device",
                                             "Nothing is lost: free some device memory, and wake again.",
                                             read_device_memory().free}};
  }

  bool make_room(std::size_t bytes) CUPOOL_UNLOCKED {
    cache_.trim_to(0, trim_depth::everything);
    others_.make_way(bytes, trim_depth::everything);
    return others_.could_make_room(bytes);
  }

  /// More than those of any card's memory take.
  static constexpr std::size_t page_tables = 64 * mebibyte;

  block_cache& cache_;
  service_context& service_;
  neighbours& others_;
  std::atomic<bool>& is_asleep_;
  std::mutex mutex_;  ///< Held for the whole of a sleep or a wake.
  sleeper own_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
