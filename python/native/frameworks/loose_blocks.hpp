// Blocks under the rules of PyTorch's and CuPy's own allocators, which differ from stream order:
//
// - Any stream may still use a block at its free. Its own is ordered after that by its next allocation.
// - Its own stream may be gone by then, or be in another thread's hands.
// - A graph may go on using it.
#pragma once

#include <mutex>
#include <vector>

#include "anchored_blocks.hpp"
#include "blocking.hpp"
#include "inventory.hpp"

namespace cupool::python {

using overflow = detail::overflow_use;

/// Thread-safe.
class loose_blocks {
 public:
  static constexpr unsigned long long no_id = pool_access::no_stream_id;

  loose_blocks(const pool_access& pool, inventory& books, capture_log& captures) noexcept
      : pool_{pool}, books_{books}, captures_{captures} {}

  /// `no_id` if it captures.
  static unsigned long long id_of(CUstream stream) noexcept {
    unsigned long long id = 0;
    return detail::surely_not_capturing(stream) && detail::try_get_id(stream, id) ? id : no_id;
  }

  /// `entry` has the stream and its id, and gets what the free will need. A default stream must be current.
  template <class Blocking>
  void* allocate(block_entry& entry, std::size_t bytes, overflow to_host, Blocking blocking) {
    CUstream stream = stream_of(entry);
    const bool in_capture = entry.stream_id == no_id;
    if (in_capture) blocking([&] { notice_capture(stream); });
    entry.born = captures_.birth(in_capture);
    if (has_parked_) blocking([&] { unpark(in_capture ? &entry : nullptr); });
    if (anchors_.any()) {
      pool_.require_awake();
      release_anchors(captures_.horizon(), blocking);
      const std::uintptr_t piece = in_capture ? 0 : anchors_.take_piece(owner_of(entry), bytes);
      entry.in_anchor = piece != 0;
      if (entry.in_anchor) return pointer_to(piece);
    }
    void* const hit = in_capture ? nullptr : pool_.try_hit(stream, entry.stream_id, bytes);
    if (hit != nullptr) return hit;
    return blocking([&] {
      return to_host == overflow::allowed ? pool_.allocate(stream, bytes)
                                          : pool_.allocate_on_device(stream, bytes);
    });
  }

  /// Whether `free` would hand the block to the cache, which alone heeds holds.
  bool goes_to_cache(const block_entry& entry) {
    return !entry.in_anchor && !captures_.may_be_in_a_graph(entry.born);
  }

  /// Follows the inventory's `begin_free`. It asks a stream that lasts whether it captures, which is the one
  /// question that is safe beside another thread's capture.
  template <class Blocking>
  void free(void* pointer, const block_entry& entry, Blocking blocking) {
    if (entry.stream_id == no_id) return park(pointer, entry);
    if (entry.stream_lasts && !detail::is_default_stream(entry.stream) &&
        !detail::surely_not_capturing(entry.stream)) {
      if (const detail::between_captures unannounced; unannounced) notice_capture(entry.stream);
    }
    free_outside_lane(pointer, entry, blocking);
  }

  /// The same for a block that even its own stream must not have before all streams and graphs are done with
  /// it.
  void free_for_nobody(void* pointer, block_entry entry) {
    entry.stream_id = no_id;
    free_outside_lane(pointer, entry, as_it_is{});
  }

  /// Gives the cache all that it can, as the frameworks do when they empty theirs. Says whether there was
  /// any.
  bool reclaim() {
    const bool had_parked = has_parked_;
    if (had_parked) unpark(nullptr);
    return (anchors_.any() && release_anchors(0, as_it_is{})) || had_parked;
  }

 private:
  struct parked_block {
    void* pointer;
    block_entry entry;
  };

  static CUstream stream_of(const block_entry& entry) noexcept {
    return detail::legacy_null_stream.resolve(entry.stream);
  }
  static anchored_blocks::owner owner_of(const block_entry& entry) noexcept {
    return {stream_of(entry), entry.stream_id, is_small(entry.requested)};
  }

  /// The body of a conditional node can refuse to tell of its end. An allocation there then fails by itself.
  void notice_capture(CUstream stream) noexcept try {
    captures_.notice(stream);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }

  template <class Blocking>
  void free_outside_lane(void* pointer, const block_entry& entry, Blocking blocking) {
    anchored_blocks::anchor whole{address_of(pointer), entry.size, owner_of(entry), entry.born};
    if (goes_to_cache(entry)) return give_to_cache(whole, blocking);
    // A block of its exact size has no room for another.
    if (pool_.takes_exact_sizes()) whole.user.stream_id = no_id;
    if (entry.has_other_streams && (entry.in_anchor || whole.user.stream_id != no_id))
      books_.end_lingering(whole.base);
    entry.in_anchor ? anchors_.return_piece({whole.base, whole.size}) : anchors_.add(whole);
  }

  template <class Blocking>
  void give_to_cache(const anchored_blocks::anchor& item, Blocking blocking) const {
    const anchored_blocks::owner& user = item.user;
    void* const pointer = pointer_to(item.base);
    if (!pool_.try_deallocate_loosely(user.stream, user.stream_id, pointer))
      blocking([&] { pool_.deallocate_loosely(user.stream, user.stream_id, pointer, item.size); });
  }

  template <class Blocking>
  bool release_anchors(capture_log::moment horizon, Blocking blocking) {
    const std::vector<anchored_blocks::anchor> released = anchors_.release_from(horizon);
    for (const anchored_blocks::anchor& item : released) give_to_cache(item, blocking);
    return !released.empty();
  }

  /// A block from a capture can serve that capture again, but for that it must be freed on its stream. Only
  /// the next allocation may touch that.
  void park(void* pointer, const block_entry& entry) {
    const std::lock_guard lock{mutex_};
    parked_.push_back({pointer, entry});
    has_parked_ = true;
  }

  /// `next` is that allocation, if it is in a capture. The blocks of other streams then stay.
  void unpark(const block_entry* next) {
    std::unique_lock lock{mutex_};
    const auto stays = [&](const parked_block& item) {
      return next != nullptr && item.entry.born == next->born && item.entry.stream != next->stream;
    };
    const auto first_due = std::partition(parked_.begin(), parked_.end(), stays);
    const std::vector<parked_block> due{first_due, parked_.end()};
    parked_.erase(first_due, parked_.end());
    has_parked_ = !parked_.empty();
    lock.unlock();
    for (const auto& [pointer, entry] : due) {
      if (next != nullptr && entry.born == next->born) {
        pool_.deallocate(stream_of(entry), pointer, entry.size);
      } else {
        free_outside_lane(pointer, entry, as_it_is{});
      }
    }
  }

  const pool_access& pool_;
  inventory& books_;
  capture_log& captures_;
  anchored_blocks anchors_;
  std::atomic<bool> has_parked_{false};
  std::mutex mutex_;
  std::vector<parked_block> parked_;
};

}  // namespace cupool::python
