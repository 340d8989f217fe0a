// The frees that cannot go to the cache at once.
//
// PyTorch's allocator does nothing with a freed block until the next allocation on the block's stream, and
// programs count on that in two ways that the cache does not allow:
//
// - They destroy a stream before the tensors that were allocated on it.
// - They use a tensor on another stream and free it there, without `record_stream`. They order its own stream
//   after that work only before it allocates again, or never use it again.
//
// So such a free waits for that allocation too, or for a wait for the device. The second kind can also end
// when the freeing stream has caught up.
#pragma once

#include <unordered_map>

#include "../framework_pool.hpp"
#include "streams.hpp"

namespace cupool::python {

/// Thread-safe.
class delayed_frees {
 public:
  delayed_frees(const pool_access& pool, primary_contexts& contexts) noexcept
      : pool_{pool}, contexts_{contexts} {}

  /// For `block_entry::stream_key`. It differs in each capture too, where the stream's id cannot be asked.
  static std::uint64_t key_of(CUstream stream) {
    const detail::stream_identity now = detail::identify(stream);
    return now.eager() ? 2 * now.id + 2 : now.capturing() ? 2 * now.id + 3 : unknown_stream;
  }

  [[nodiscard]] bool any() const noexcept { return any_; }

  /// For a block whose free will be delayed. By its end, `stream` may be gone too.
  void record_stream(void* pointer, torch_stream stream) {
    const std::lock_guard lock{mutex_};
    add_once(recorded_[pointer], stream);
  }

  void add(void* pointer, const block_entry& entry, std::optional<torch_stream> freed_on) {
    std::unique_lock lock{mutex_};
    const auto recorded = recorded_.extract(pointer);
    if (!recorded.empty()) {
      lock.unlock();
      for (const torch_stream other : recorded.mapped())
        pool_.record_use(pointer, stream_scope{contexts_, other}.get());
      lock.lock();
    }
    batch& joined = batches_[{entry.stream, entry.stream_key}];
    joined.blocks.push_back(pointer);
    any_ = true;
    if (!freed_on || entry.stream_key != 0) return;
    joined.users.add(contexts_, *freed_on);
    if (!freed_on->lasts) joined.users.fence(contexts_);
  }

  /// At an allocation, whose entry names its stream.
  void complete_on(const block_entry& entry, CUstream stream) {
    if (entry.stream_key == unknown_stream) return;
    std::unique_lock lock{mutex_};
    const auto due = batches_.extract({entry.stream, entry.stream_key});
    any_ = !batches_.empty();
    lock.unlock();
    if (!due.empty()) free_on(stream, due.mapped());
  }

  /// Those of streams that last, as far as the freeing streams have caught up.
  void complete_finished() {
    batch_map due;
    {
      const std::lock_guard lock{mutex_};
      for (auto next = batches_.begin(); next != batches_.end();) {
        const auto entry = next++;
        const auto& [stream, key] = entry->first;
        if (key != 0 || pool_access::stream_on_device{pool_, stream}.may_capture()) continue;
        entry->second.users.fence(contexts_);
        if (entry->second.users.have_ended()) due.insert(batches_.extract(entry));
      }
      any_ = !batches_.empty();
    }
    for (const auto& [name, item] : due)
      free_on(pool_access::stream_on_device{pool_, name.first}.get(), item);
  }

  /// Says whether there were any.
  bool complete_all() {
    std::unique_lock lock{mutex_};
    const batch_map due = std::exchange(batches_, {});
    lock.unlock();
    if (due.empty()) return false;
    try {
      pool_.wait_for_device();
    } catch (...) {
      lock.lock();
      std::vector<void*>& kept = batches_[{nullptr, unknown_stream}].blocks;
      for (const auto& [name, item] : due) kept.insert(kept.end(), item.blocks.begin(), item.blocks.end());
      throw;
    }
    for (const auto& [name, item] : due) free_on(nullptr, item);
    return true;
  }

 private:
  struct batch {
    std::vector<void*> blocks;
    stream_uses users;
  };
  using batch_map = std::map<std::pair<CUstream, std::uint64_t>, batch>;

  static constexpr std::uint64_t unknown_stream = 1;

  void free_on(CUstream stream, const batch& due) const noexcept {
    for (void* pointer : due.blocks) pool_.deallocate(stream, pointer, 0);
  }

  const pool_access& pool_;
  primary_contexts& contexts_;
  std::atomic<bool> any_{false};
  std::mutex mutex_;
  batch_map batches_;  ///< By their stream's handle and key.
  std::unordered_map<void*, std::vector<torch_stream>> recorded_;
};

}  // namespace cupool::python
