// `record_stream` for the tensors in a pool's cache.
#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <unordered_map>

#include "../frameworks/framework_pool.hpp"
#include "streams.hpp"

namespace cupool::python {

/// Thread-safe.
class recorded_streams {
 public:
  recorded_streams(framework_pool& pool, primary_contexts& contexts) noexcept
      : owner_{pool}, pool_{pool.pool()}, contexts_{contexts} {}

  void add(const inventory::found_block& block, torch_stream stream) {
    void* const pointer = pointer_to(block.address);
    const stream_scope on{contexts_, stream};
    const bool captures = on.may_capture();
    const bool is_tied = captures && tie_to_graph(pointer, on.get());
    // The per-thread stream is another one on the thread that frees.
    const bool is_per_thread = on.get() == CU_STREAM_PER_THREAD;
    if (!captures && (is_per_thread || (!block.entry.is_tensor && !stream.lasts)))
      pool_.record_use(pointer, on.get());
    if (!block.entry.is_tensor) {  // Another framework frees it.
      if (stream.lasts && !is_per_thread) pool_.record_stream(pointer, on.get());
      return;
    }
    const std::lock_guard lock{mutex_};
    record& found = live_[pointer];
    found.uses.add(contexts_, stream);
    found.is_held = found.is_held || is_tied || is_per_thread;
    found.is_kept_for_good = found.is_kept_for_good || (captures && !is_tied);
  }

  /// Follows the inventory's `begin_free` of a tensor that has other streams.
  void free(void* pointer, const block_entry& entry) {
    std::list<freed_tensor> freed{};
    freed.push_back({take_record(pointer), pointer, entry});
    if (freed.front().is_kept_for_good || try_to_hold(freed.front())) return;
    freed.front().uses.fence(contexts_);
    const std::lock_guard lock{mutex_};
    pending_.splice(pending_.end(), freed);
    has_pending_ = true;
  }

  [[nodiscard]] bool has_pending() const noexcept { return has_pending_; }

  /// Ends the frees whose streams have finished: all, or up to the first that has to wait. Says whether there
  /// were any.
  bool settle(bool all) {
    std::list<freed_tensor> ended;
    {
      const std::lock_guard lock{mutex_};
      for (auto next = pending_.begin(); next != pending_.end();) {
        const auto item = next++;
        item->uses.fence(contexts_);
        if (item->uses.have_ended()) {
          ended.splice(ended.end(), pending_, item);
        } else if (!all) {
          break;
        }
      }
      has_pending_ = !pending_.empty();
    }
    for (const freed_tensor& item : ended) finish(item);
    return !ended.empty();
  }

 private:
  struct record {
    stream_uses uses;
    bool is_held = false;  ///< The cache has a hold on it, beside what `uses` shows.
    bool is_kept_for_good = false;
  };
  struct freed_tensor : record {
    void* pointer;
    block_entry entry;
  };

  /// The body of a conditional node can refuse the tie. Nothing will then say when its graph is gone.
  bool tie_to_graph(void* pointer, CUstream capturing) const try {
    pool_.record_use(pointer, capturing);
    return true;
  } catch (const cuda_error&) {
    return false;
  }

  record take_record(void* pointer) {
    const std::lock_guard lock{mutex_};
    auto found = live_.extract(pointer);
    return found.empty() ? record{} : std::move(found.mapped());
  }

  [[nodiscard]] bool is_pinned() const noexcept { return pool_.settings().kind == memory_kind::pinned; }

  /// The cache can wait for a block that it holds, where it would otherwise grow. False if it would not get
  /// the block, or if a capture forbids touching the streams.
  bool try_to_hold(const freed_tensor& item) {
    const detail::between_captures pass;
    if (!pass || !(is_pinned() || owner_.loose().goes_to_cache(item.entry))) return false;
    try {
      for (const torch_stream other : item.uses.unfenced())
        pool_.record_use(item.pointer, stream_scope{contexts_, other}.get());
    } catch (const cuda_error&) {
      owner_.loose().free_for_nobody(item.pointer, item.entry);
      return true;
    }
    finish(item);
    return true;
  }

  void finish(const freed_tensor& item) {
    if (is_pinned()) return pool_.deallocate(nullptr, item.pointer, item.entry.size);
    loose_blocks& loose = owner_.loose();
    item.is_held && !loose.goes_to_cache(item.entry) ? loose.free_for_nobody(item.pointer, item.entry)
                                                     : loose.free(item.pointer, item.entry, as_it_is{});
  }

  framework_pool& owner_;
  const pool_access& pool_;
  primary_contexts& contexts_;
  std::atomic<bool> has_pending_{false};
  std::mutex mutex_;
  std::unordered_map<void*, record> live_;
  std::list<freed_tensor> pending_;  ///< Oldest first.
};

}  // namespace cupool::python
