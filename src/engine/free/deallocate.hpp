// A free that is no hit: the stamps and holds that order it before the block's reuse.
#pragma once

#include <variant>

#include "../../base/surroundings.hpp"
#include "../supply/groups.hpp"
#include "../supply/uncached.hpp"
#include "batch.hpp"
#include "follow.hpp"
#include "recorded_streams.hpp"
#include "shed.hpp"
#include "shed_foreign.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// The parts of the engine that a free calls on.
struct free_parts {
  cache_core& cache;
  supplier& supplies;
  recorded_streams& recorded;
  shedder& shedding;
};

/// This has one hold of its own on the block, which for either kind of `run` is withheld.
class ordered_free {
 public:
  ordered_free(pool_lock& lock, const free_parts& parts, block& item) noexcept
      : lock_{lock}, parts_{parts}, cache_{lock.cache}, item_{item}, follower_{lock, item} {
    CUPOOL_ASSERT(item.state != block::status::free);
  }

  /// The handle is null for a synchronous free.
  void run(given_stream stream) noexcept CUPOOL_LOCKED {
    follow_recorded_streams(stream.handle != nullptr && !stream.known_eager);
    persevere([&]() CUPOOL_LOCKED {
      if (stream.handle == nullptr) return follower_.hold_for_own_graph();
      follower_.follow(stream, [&](stream_heap& on) CUPOOL_LOCKED { finish_on(on); });
    });
    if (done_) return;

    stream_heap& owner = owner_of(item_);
    const bool transient = item_.parent->transient;
    if (item_.parent->birth == 0 && owner.unfenced_traffic != 0) cache_.heaps.note_missed_birth();
    segment& parent = *item_.parent;
    if (owner.is_loose) {  // Its stream's programs leave streams out, whichever way they free.
      const heap_lock locked{owner};
      owner.blocks().stamp(item_);
    }
    drop_hold(item_);
    // Any free but one in the block's own open capture leaves a hold for its graph.
    if (parent.for_group() && owner.role == heap_role::lane && parent.idle()) {
      left_unmapped_ =
          share_with_group(lock_, parts_.supplies, parent) == page_map::replacement::left_unmapped;
    } else if (transient) {
      return_finished(owner);
    }
  }

  /// Touches no stream but those given to `record_stream`. Only the stream with that id gets the block before
  /// a context fence.
  void run_loosely(unsigned long long stream_id) noexcept CUPOOL_LOCKED {
    cache_.heaps.note_loose_free();
    follow_recorded_streams(/*in_capture=*/false);
    persevere([&]() CUPOOL_LOCKED {
      follower_.hold_for_own_graph();
      stream_heap& owner = owner_of(item_);
      if (!heap_set::serves(owner, stream_id)) return cache_.heaps.hold(cache_.heaps.limbo(), item_);
      const heap_lock locked{owner};
      owner.make_loose();
      owner.blocks().stamp(item_);
    });
    drop_hold(item_);
  }

  void follow_recorded_streams(bool in_capture) noexcept CUPOOL_LOCKED {
    parts_.recorded.take(item_, [&](const recorded_streams::entry& other) CUPOOL_LOCKED {
      std::optional<bool> contested;  // A second try need not watch again.
      persevere([&]() CUPOOL_LOCKED { follow_recorded(other, in_capture, contested); });
    });
  }

  [[nodiscard]] bool in_host_function() const noexcept { return in_host_function_; }
  [[nodiscard]] bool left_unmapped() const noexcept { return left_unmapped_; }

 private:
  /// The freeing stream is the last that the block has to follow.
  void finish_on(stream_heap& on) CUPOOL_LOCKED {
    &on == &owner_of(item_) ? finish_on_own(on) : finish_on_other(on);
  }

  void finish_on_own(stream_heap& on) noexcept CUPOOL_LOCKED {
    done_ = true;
    if (try_deallocate_uncached(lock_, item_, on)) return;
    segment& parent = *item_.parent;
    // No allowance covers a block that stays withheld.
    if (item_.hold_count != 1) lock_.fence(on);
    {
      const heap_lock locked{on};
      on.blocks().stamp(item_);
      drop_hold(on, item_);
    }
    parts_.shedding.shed(lock_, on, parent);
  }

  void finish_on_other(stream_heap& on) CUPOOL_LOCKED {
    const bool must_go = !may_hold(cache_, item_);
    if (must_go || item_.parent->kind == segment_kind::whole)
      done_ = try_shed_foreign(lock_, item_, on, must_go ? waiting::allowed : waiting::forbidden);
    if (!done_) {
      follower_.follow_eager(on, item_.size);
      return open_batch(on);
    }
    const heap_lock locked{on};
    if (on.fence_limit == 0) lock_.fence(on);
  }

  /// The source releases what is above its threshold only at a synchronise that covers the return.
  void return_finished(stream_heap& owner) noexcept CUPOOL_LOCKED try {
    lock_.flush();
    if (give_back_transient(lock_, owner) == 0 || cache_.store.threshold == SIZE_MAX) return;
    lock_.unlocked([&] {
      const driver_scope scope{cache_.source->service};
      cache_.source->await_releases();
    });
  } catch (const cuda_error&) {  // NOLINT(bugprone-empty-catch): the next synchronise will do.
  }

  /// A free cannot fail, so `step` gets another try, and then the most cautious holds stand in for it.
  template <class Step>
  void persevere(Step step) noexcept CUPOOL_LOCKED {
    for (int tries = 0; tries <= tries_in_a_free; ++tries) {
      try {
        if (tries < tries_in_a_free) return step();
        if (!follower_.in_unwatched_capture()) return follower_.hold_for_everything();
      } catch (const cuda_error& error) {
        in_host_function_ = in_host_function_ || error.code() == cudaErrorNotPermitted;
      } catch (...) {  // NOLINT(bugprone-empty-catch)
      }
    }
    add_hold(item_);  // For good: a graph may use the block, and nothing will say when that graph is gone.
  }

  void follow_recorded(const recorded_streams::entry& other, bool in_capture,
                       std::optional<bool>& contested) CUPOOL_LOCKED {
    const bool has_context = other.context.handle != nullptr;
    // If it was a green context, its default stream is gone but the work runs on.
    if (has_context && other.context.destroyed()) return follower_.hold_for_everything();
    if (!has_context && is_default_stream(other.stream))
      return follower_.follow_in_every_context(other.stream);
    follower_.in_context(other.context.handle, [&]() CUPOOL_LOCKED {
      if (!contested) contested = parts_.recorded.is_contested(lock_, other.stream, in_capture);
      if (*contested) return follower_.follow_without_touching(other.stream);
      follower_.follow(other.stream);
    });
  }

  pool_lock& lock_;
  const free_parts& parts_;
  cache_core& cache_;
  block& item_;
  stream_follower follower_;
  bool done_ = false;  ///< This has no hold any more, so the block may be gone.
  bool in_host_function_ = false;
  bool left_unmapped_ = false;
};

/// What to tell the user about a free, once no lock is held.
struct complaint {
  const char* outcome;
  const char* reason;
};

/// Withholds the live block that starts there, and adds the hold that an `ordered_free` needs.
inline std::variant<block*, complaint> begin_free(cache_core& cache,
                                                  std::uintptr_t address) noexcept CUPOOL_LOCKED {
  const segment* const parent = cache.store.containing(address);
  if (parent == nullptr) return complaint{"ignored", "it is not from this pool, or was freed already"};
  stream_heap& owner = owner_of(*parent);
  const heap_lock locked{owner};
  block* const item = owner.blocks().find_live(address);
  if (item == nullptr) return complaint{"ignored", "it was freed already, or is not the start of a block"};
  cache.gauge.remove(own_seat(), *item);
  owner.blocks().withhold(*item);
  add_hold(*item);
  return item;
}

inline std::optional<complaint> free_loosely_at(const free_parts& parts, unsigned long long stream_id,
                                                std::uintptr_t address) noexcept CUPOOL_UNLOCKED {
  cache_core& cache = parts.cache;
  pool_lock lock{cache};
  const std::variant<block*, complaint> begun = begin_free(cache, address);
  if (const complaint* const problem = std::get_if<complaint>(&begun)) return *problem;
  ordered_free{lock, parts, **std::get_if<block*>(&begun)}.run_loosely(stream_id);
  return std::nullopt;
}

inline void hold_for_recorded_streams(const free_parts& parts, const void* pointer) CUPOOL_UNLOCKED {
  pool_lock lock{parts.cache};
  const scoped_hold held{parts.cache, pointer};
  ordered_free{lock, parts, held.item}.follow_recorded_streams(/*in_capture=*/false);
}

inline std::optional<complaint> free_block_at(const free_parts& parts, given_stream stream,
                                              std::uintptr_t address) noexcept CUPOOL_UNLOCKED {
  cache_core& cache = parts.cache;
  pool_lock lock{cache};
  const std::variant<block*, complaint> begun = begin_free(cache, address);
  if (const complaint* const problem = std::get_if<complaint>(&begun)) return *problem;
  block* const item = *std::get_if<block*>(&begun);
  if (stream.known_eager && join_batch(cache, stream.handle, *item)) return std::nullopt;
  const extent freed = item->span();
  ordered_free free{lock, parts, *item};
  free.run(stream);
  if (cache.store.runs_must_shrink && !free.in_host_function())
    parts.supplies.shrink_after_free(lock, freed, stream.known_eager ? waiting::allowed : waiting::forbidden);
  if (free.left_unmapped())
    return complaint{"failed in",
                     "the driver left its addresses unmapped, so this capture's graph must not be launched"};
  if (!free.in_host_function()) return std::nullopt;
  return complaint{"delayed",
                   "a host function cannot call CUDA, so the block comes back only at a trim or exhaustion: "
                   "use deallocate_sync there, and record_use in place of record_stream"};
}

inline void deallocate_in_order(const free_parts& parts, given_stream stream, void* pointer,
                                std::size_t bytes) noexcept CUPOOL_UNLOCKED {
  watch_exit_and_fork();
  const std::optional<complaint> problem =
      free_block_at(parts, stream, reinterpret_cast<std::uintptr_t>(pointer));
  if (problem) report({pointer, bytes, problem->reason}, problem->outcome);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
