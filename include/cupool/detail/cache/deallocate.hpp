// Frees: the hit, and the holds that order every other free before the block's reuse.
#pragma once

#include <cupool/detail/cache/contest.hpp>
#include <cupool/detail/cache/follow.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// A free that needs more than its own heap. It has one hold of its own on the block.
class ordered_free {
 public:
  ordered_free(pool_lock& lock, block& item) noexcept : lock_{lock}, item_{item}, follower_{lock, item} {}

  /// `stream` is null for a synchronous free. `checked` says that it is known not to capture.
  void run(CUstream stream, bool checked) noexcept {
    if (!lock_.cache.recorded.empty()) follow_recorded_streams(stream != nullptr && !checked);
    if (stream != nullptr) {
      persevere([&] { follower_.follow(stream, occasion::free, checked); });
    } else if (graph_arena* const arena = owner_of(*item_.home).arena) {
      persevere([&] { graph_set::hold(*arena, item_); });
    }
    if (follower_.driver_has_it()) return;

    stream_heap& owner = owner_of(*item_.home);
    const bool transient = item_.home->transient;
    heap_set::drop_hold(item_);
    if (!transient) return;
    lock_.flush();
    lock_.cache.heaps.poll(owner);
    give_back_transient(lock_, owner);
  }

  [[nodiscard]] bool in_host_function() const noexcept { return in_host_function_; }

 private:
  using occasion = stream_follower::occasion;

  /// A free cannot fail, so `step` gets a second try, and then the most cautious holds stand in for it.
  template <class Step>
  void persevere(Step step) noexcept {
    for (int tries = 0; tries < 3; ++tries) {
      try {
        if (tries < 2) return step();
        if (!follower_.in_unwatched_capture()) return follower_.hold_for_everything();
      } catch (const cuda_error& error) {
        in_host_function_ = in_host_function_ || error.code() == cudaErrorNotPermitted;
      } catch (...) {  // NOLINT(bugprone-empty-catch)
      }
    }
    ++item_.holds;  // For good: a graph may use the block, and nothing will say when that graph is gone.
  }

  void follow_recorded_streams(bool in_capture) noexcept {
    const auto entry = lock_.cache.recorded.extract(&item_);
    if (entry.empty()) return;
    for (const recorded_stream& other : entry.mapped()) {
      std::optional<bool> contested;  // A second try need not watch again.
      persevere([&] { follow_recorded(other, in_capture, contested); });
    }
    --item_.holds;
  }

  void follow_recorded(const recorded_stream& other, bool in_capture, std::optional<bool>& contested) {
    const bool has_context = other.context.handle != nullptr;
    // If it was a green context, its default stream is gone but the work runs on.
    if (has_context && other.context.destroyed()) return follower_.hold_for_everything();
    if (!has_context && is_default_stream(other.stream))
      return follower_.follow_in_every_context(other.stream);
    follower_.in_context(other.context.handle, [&] {
      if (!contested) contested = is_contested(lock_, other.stream, in_capture);
      if (*contested) return follower_.follow_without_touching(other.stream);
      follower_.follow(other.stream, occasion::use);
    });
  }

  pool_lock& lock_;
  block& item_;
  stream_follower follower_;
  bool in_host_function_ = false;
};

CUPOOL_NOINLINE inline void deallocate_on_miss(cache_state& cache, CUstream stream, bool checked,
                                               void* pointer, std::size_t bytes) noexcept {
  watch_exit_and_fork();
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  std::optional<pool_lock> lock{cache};
  const segment* const home = cache.store.containing(address);
  block* item = nullptr;
  if (home != nullptr) {
    stream_heap& owner = owner_of(*home);
    const heap_lock locked{owner};
    item = owner.find_live(address);
    if (item != nullptr) {
      owner.hold_back(*item);
      ++item->holds;
    }
  }
  if (item == nullptr) {
    lock.reset();
    return report({pointer, bytes,
                   home != nullptr ? "it was freed already, or is not the start of a block"
                                   : "it is not from this pool, or was freed already"});
  }

  ordered_free free{*lock, *item};
  free.run(stream, checked);
  if (!free.in_host_function()) return;
  lock.reset();
  report({pointer, bytes,
          "a host function cannot call CUDA, so the block comes back only at a trim or exhaustion: "
          "use deallocate_sync there, and record_use in place of record_stream"},
         "delayed");
}

/// Needs the heap's lock. Null unless the block is live in `from` and its free concerns no one else.
CUPOOL_INLINE block* find_plain_block(stream_heap& from, void* pointer) noexcept {
  from.settle();
  block* const item = from.find_live(reinterpret_cast<std::uintptr_t>(pointer));
  return CUPOOL_LIKELY(item != nullptr && item->holds == 0 && !item->home->transient) ? item : nullptr;
}

/// The hit, for a stream that does not capture. It records no event: only this heap's stream gets the block.
///
/// It does not ask a created stream for its id. If the handle has passed to a new stream, the block lands in
/// an epoch of the old heap that is never fenced, and no allocation trusts that heap again.
CUPOOL_INLINE bool deallocate_cached(cache_state& cache, CUstream stream, void* pointer) noexcept {
  unsigned long long id = 0;
  if (is_default_stream(stream) && driver().stream_id(stream, &id) != CUDA_SUCCESS) return false;
  const std::uintptr_t key = heap_directory::key_of(stream, id);
  stream_heap* const to = cache.heaps.directory().find(key);
  if (CUPOOL_UNLIKELY(to == nullptr)) return false;

  const std::lock_guard lock{to->lock};
  if (CUPOOL_UNLIKELY(to->key.load(std::memory_order_relaxed) != key)) return false;
  block* const item = find_plain_block(*to, pointer);
  if (CUPOOL_UNLIKELY(item == nullptr)) return false;
  segment& home = *item->home;
  if (CUPOOL_UNLIKELY(to->unfenced_idle_bytes() + (home.used == 1 ? home.size : 0) >= to->fence_limit))
    return false;
  home.stamp = to->epoch();
  to->stash(*item);
  return true;
}

CUPOOL_INLINE bool deallocate_cached_sync(cache_state& cache, void* pointer) noexcept {
  stream_heap& host = cache.heaps.host();
  const std::lock_guard lock{host.lock};
  block* const item = find_plain_block(host, pointer);
  if (item != nullptr) host.stash(*item);
  return item != nullptr;
}

/// A null `stream` means synchronous.
CUPOOL_INLINE void deallocate(cache_state& cache, CUstream stream, void* pointer,
                              std::size_t bytes) noexcept {
  const bool checked = stream != nullptr && surely_not_capturing(stream);
  if (CUPOOL_LIKELY(checked) ? deallocate_cached(cache, stream, pointer)
                             : stream == nullptr && deallocate_cached_sync(cache, pointer)) {
    return;
  }
  deallocate_on_miss(cache, stream, checked, pointer, bytes);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
