// The frees that cannot go to the cache at once.
//
// PyTorch's allocator does nothing with a freed block until the block's stream next allocates one of its size
// class, and programs count on that in ways that the cache does not allow:
//
// - They destroy a stream before the tensors that were allocated on it.
// - They use a tensor on another stream, or in a capture, and free it there without `record_stream`. They
// order
//   its own stream after that work only before it allocates again, or never use it again.
//
// So such a free waits for that allocation too, or for a wait for the device. If both streams last, it can
// also end when the freeing one has caught up.
#pragma once

#include <unordered_map>

#include "../framework_pool.hpp"
#include "streams.hpp"

namespace cupool::python {

/// Thread-safe.
class delayed_frees {
 public:
  delayed_frees(framework_pool& pool, primary_contexts& contexts) noexcept
      : owner_{pool}, pool_{pool.pool()}, contexts_{contexts} {}

  /// For `block_entry::stream_key`. It differs in each capture too, where the stream's id cannot be asked.
  static std::uint64_t key_of(CUstream stream) {
    const detail::stream_identity now = detail::identify(stream);
    return now.eager() ? 2 * now.id + 2 : now.capturing() ? 2 * now.id + 3 : unknown_stream;
  }

  [[nodiscard]] bool any() const noexcept { return any_; }
  /// Whether so much belongs to streams that are gone that it is worth a wait for the device.
  [[nodiscard]] bool keeps_too_much() const noexcept { return abandoned_bytes_ > most_abandoned_bytes; }

  /// For a block whose free will be delayed. By its end, `stream` may be gone too.
  void record_stream(void* pointer, torch_stream stream) {
    const std::lock_guard lock{mutex_};
    add_once(recorded_[pointer], stream);
  }

  /// `follows` is the freeing stream, if that lasts and is not capturing.
  void add(void* pointer, const block_entry& entry, std::optional<torch_stream> follows) {
    std::unique_lock lock{mutex_};
    const auto recorded = recorded_.extract(pointer);
    if (!recorded.empty()) {
      lock.unlock();
      for (const torch_stream other : recorded.mapped())
        pool_.record_use(pointer, stream_scope{contexts_, other}.get());
      lock.lock();
    }
    const bool can_end_early = follows && entry.stream_key == 0;
    batch& joined = batches_[{entry.stream, entry.stream_key, is_small(entry.requested), can_end_early}];
    joined.blocks.push_back(pointer);
    joined.bytes += entry.size;
    if (can_end_early) joined.users.add(contexts_, *follows);
    any_ = true;
  }

  /// At an allocation, whose entry names its stream. An earlier stream with its handle will allocate no more.
  void complete_on(const block_entry& entry, CUstream stream) {
    if (entry.stream_key == unknown_stream) return;
    batch_map due;
    {
      const std::lock_guard lock{mutex_};
      for (auto next = batches_.lower_bound({entry.stream});
           next != batches_.end() && next->first.stream == entry.stream;) {
        const auto item = next++;
        const batch_name& name = item->first;
        if (name.stream_key == entry.stream_key) {
          if (name.small == is_small(entry.requested)) due.insert(batches_.extract(item));
        } else if (name.stream_key != 0 && entry.stream_key != 0 && stream != CU_STREAM_PER_THREAD) {
          abandon(batches_.extract(item).mapped());
        }
      }
      any_ = !batches_.empty();
    }
    for (const auto& [name, item] : due) free_on(stream, item.blocks);
  }

  /// Those that can end early, as far as the freeing streams have caught up.
  void complete_finished() {
    batch_map due;
    {
      const std::lock_guard lock{mutex_};
      for (auto next = batches_.begin(); next != batches_.end();) {
        const auto item = next++;
        if (!item->first.can_end_early ||
            pool_access::stream_on_device{pool_, item->first.stream}.may_capture())
          continue;
        item->second.users.fence(contexts_);
        if (item->second.users.have_ended()) due.insert(batches_.extract(item));
      }
      any_ = !batches_.empty();
    }
    for (const auto& [name, item] : due)
      free_on(pool_access::stream_on_device{pool_, name.stream}.get(), item.blocks);
  }

  /// Says whether there were any.
  bool complete_all() {
    std::unique_lock lock{mutex_};
    for (const auto& [name, item] : std::exchange(batches_, {})) abandon(item);
    const std::vector<void*> due = std::exchange(abandoned_, {});
    abandoned_bytes_ = 0;
    any_ = false;
    lock.unlock();
    if (due.empty()) return false;
    try {
      owner_.wait_for_device();
    } catch (...) {
      lock.lock();
      abandoned_.insert(abandoned_.end(), due.begin(), due.end());
      throw;
    }
    free_on(nullptr, due);
    return true;
  }

 private:
  struct batch_name {
    CUstream stream = nullptr;
    std::uint64_t stream_key = 0;
    bool small = false, can_end_early = false;

    friend bool operator<(const batch_name& a, const batch_name& b) noexcept {
      return std::tie(a.stream, a.stream_key, a.small, a.can_end_early) <
             std::tie(b.stream, b.stream_key, b.small, b.can_end_early);
    }
  };

  struct batch {
    std::vector<void*> blocks;
    std::size_t bytes = 0;
    stream_uses users;
  };
  using batch_map = std::map<batch_name, batch>;

  static constexpr std::uint64_t unknown_stream = 1;
  /// As much as the cache lets all streams keep.
  static constexpr std::size_t most_abandoned_bytes = 64 * detail::mebibyte;

  void abandon(const batch& item) {
    abandoned_.insert(abandoned_.end(), item.blocks.begin(), item.blocks.end());
    abandoned_bytes_ += item.bytes;
  }

  void free_on(CUstream stream, const std::vector<void*>& blocks) const noexcept {
    for (void* pointer : blocks) pool_.deallocate(stream, pointer, 0);
  }

  framework_pool& owner_;
  const pool_access& pool_;
  primary_contexts& contexts_;
  std::atomic<bool> any_{false};
  std::atomic<std::size_t> abandoned_bytes_{0};
  std::mutex mutex_;
  batch_map batches_;
  std::vector<void*> abandoned_;  ///< Only a wait for the device ends these.
  std::unordered_map<void*, std::vector<torch_stream>> recorded_;
};

}  // namespace cupool::python
