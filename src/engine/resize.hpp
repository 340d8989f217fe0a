// Changing the size of a live block in a run, without copying it.
#pragma once

#include "allocate.hpp"
#include "carry.hpp"
#include "deallocate.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Null unless a live block in a run starts there.
inline block* find_in_run(cache_state& cache, const void* pointer) noexcept CUPOOL_LOCKED {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  const segment* const run = cache.store.containing(address);
  if (run == nullptr || !run->is_run) return nullptr;
  stream_heap& owner = owner_of(*run);
  const heap_lock lock{owner};
  return owner.blocks().find_live(address);
}

/// The rest becomes a block of its own, and is freed like any other.
inline bool shrink_block(cache_state& cache, CUstream stream, block& item, std::size_t size) CUPOOL_UNLOCKED {
  void* rest = nullptr;
  {
    pool_lock lock{cache};
    collect_some(lock);
    stream_heap& owner = owner_of(item);
    const heap_lock locked{owner};
    if (item.hold_count != 0) return false;
    const std::size_t spaced = round_up(size, block_spacing);
    if (spaced < item.size) rest = owner.blocks().split_live(item, spaced).pointer();
    cache.gauge.remove(own_seat(), item.live_size() - size);
    owner.blocks().extend(item, size);
  }
  if (rest != nullptr) deallocate_in_order(cache, {stream, true}, rest, 0);
  return true;
}

/// One attempt at adding a request's bytes to a block.
class block_growth {
 public:
  enum class outcome { done, no_room, better_copied };

  block_growth(attempt& current, block*& item) noexcept
      : attempt_{current}, cache_{current.cache}, item_{item} {}

  /// Sets `pointer` if the block moves.
  outcome run(void*& pointer, page_supply::pressure how) CUPOOL_LOCKED {
    collect_some(attempt_.lock);
    attempt_.flush();
    stream_heap& own = attempt_.own_heap();
    if (!bring_to(own)) return outcome::better_copied;
    bool has_hole = false;
    {
      const heap_lock lock{own};
      const std::size_t size = item_->live_size() + attempt_.wanted.size();
      if (own.blocks().extend(*item_, size)) return outcome::done;
      // A copy into memory that is free anyway costs no more of it, and is far quicker than moving pages.
      if (cache_.pages == nullptr || has_free_run_block(own, size)) return outcome::better_copied;
      has_hole = has_hole_above(cache_, *item_, round_up(size, block_spacing) - item_->size);
    }
    if (!has_hole) {
      block* const moved = block_carrier{attempt_, *item_}.run();
      if (moved == nullptr) return outcome::better_copied;
      pointer = (item_ = moved)->pointer();
      attempt_.flush();
    }
    return page_supply{attempt_, *item_, how}.serve() != nullptr ? outcome::done : outcome::no_room;
  }

 private:
  /// A block of another heap can come only if that heap has finished with its memory.
  bool bring_to(stream_heap& own) CUPOOL_LOCKED {
    if (&owner_of(*item_) == &own) return true;
    stream_heap& from = owner_of(*item_);
    poll_fences(from);
    const heap_lock lock{from};
    const heap_lock also{own};
    segment& run = isolate(cache_, from, *item_, item_->span());
    const bool finished = from.has_finished_with(run);
    if (finished) own.blocks().adopt(run);
    finished ? join_neighbours(cache_, own, run) : join_neighbours(cache_, from, run);
    return finished;
  }

  attempt& attempt_;
  cache_state& cache_;
  block*& item_;
};

inline bool grow_block(cache_state& cache, block* item, const request& added,
                       void*& pointer) CUPOOL_UNLOCKED {
  const auto try_once = [&](page_supply::pressure how) {
    pool_lock lock{cache};
    attempt current{lock, added};
    return block_growth{current, item}.run(pointer, how);
  };
  block_growth::outcome result =
      could_ever_fit(cache, added) ? try_once(page_supply::pressure::none) : block_growth::outcome::no_room;
  if (result == block_growth::outcome::no_room) {
    // An ordinary allocation takes every step of exhaustion, and its free leaves the room to this stream.
    CUstream stream = added.stream->handle;
    deallocate_in_order(cache, {stream, true}, allocate_or_throw(cache, stream, added.bytes, granule),
                        added.bytes);
    result = try_once(page_supply::pressure::exhaustion);
  }
  if (result == block_growth::outcome::done) cache.gauge.add(own_seat(), added.bytes);
  return result == block_growth::outcome::done;
}

/// See `block_cache::resize`.
inline bool resize_block(cache_state& cache, CUstream stream, void*& pointer,
                         std::size_t bytes) CUPOOL_UNLOCKED {
  if (cache.runs == nullptr || bytes <= largest_small_block || bytes > largest_request ||
      !cache.runs->could_ever_hold(bytes))
    return false;
  block* item = nullptr;
  {
    const pool_guard guard{cache};
    item = find_in_run(cache, pointer);
  }
  if (item == nullptr) return false;
  const driver_scope scope{cache.source->service};
  if (scope.borrowed_context() && is_default_stream(stream)) return false;
  const stream_identity identity = identify(stream);
  if (!identity.eager()) return false;
  const std::size_t size = round_up(bytes, granule), before = item->live_size();
  if (size == before) return true;
  return size < before ? shrink_block(cache, stream, *item, size)
                       : grow_block(cache, item, {size - before, granule, identity}, pointer);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
