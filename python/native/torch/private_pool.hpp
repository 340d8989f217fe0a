// One of PyTorch's private pools: a MemPool, or the memory of the graphs that were captured with one `pool=`.
//
// PyTorch promises more than a capture in the cache gets: a later graph reuses what an earlier one has freed,
// and a checkpoint brings blocks back at their old addresses.
#pragma once

#include <list>

#include "paged_arena.hpp"
#include "streams.hpp"

namespace cupool::python {

struct placed_block {
  std::pair<CUstream, bool> arena_key;  ///< Its stream, and whether it is small.
  placement place;
  std::size_t requested;
  call_site site;
};

struct pool_checkpoint final : checkpoint {
  pool_id pool;
  std::vector<placed_block> blocks;
};

/// Needs its device's lock.
class private_pool {
 public:
  const pool_id id;
  int references = 0;
  bool serves_shortages = false;
  bool splits_segments = true;

  /// Without `pages`, it has fixed segments: from `source`, or else from `cudaMalloc`.
  private_pool(framework_pool& pool, primary_contexts& contexts, pool_id name, detail::page_map* pages,
               std::shared_ptr<segment_source> source) noexcept
      : id{name}, pool_{pool}, contexts_{contexts}, pages_{pages}, source_{std::move(source)} {}

  /// A new stream with an old one's handle gets its arenas, but is not ordered after its work. Says whether
  /// `stream` is such a one, so that the caller must wait for the device and then call `accept`.
  [[nodiscard]] bool is_newcomer(CUstream handle, unsigned long long stream_id) const {
    const auto known = stream_ids_.find(handle);
    return known != stream_ids_.end() && known->second != stream_id;
  }
  void accept(CUstream handle, unsigned long long stream_id) { stream_ids_[handle] = stream_id; }

  /// Empty if no free block fits.
  std::optional<receipt> reuse(const request& wanted) {
    const auto found = arenas_.find(key_for(wanted));
    if (found == arenas_.end()) return std::nullopt;
    return take(wanted, found->second->find(size_of(wanted), address_of(wanted.address)));
  }

  /// Empty if there is no room.
  std::optional<receipt> grow(const request& wanted) {
    if (wanted.bytes > detail::largest_request) return std::nullopt;
    return take(wanted, arena_for(key_for(wanted)).grow(size_of(wanted)));
  }

  void record_stream(std::uintptr_t address, torch_stream stream) {
    live_.at(address).uses.add(contexts_, stream);
  }

  /// Follows the inventory's `begin_free`.
  void free(std::uintptr_t address) {
    auto entry = live_.extract(address);
    if (!entry.mapped().uses.any()) return vacate(entry.mapped());
    pending_.emplace_back(std::move(entry.mapped())).uses.fence(contexts_);
  }

  /// Takes back the blocks that other streams have finished with: all, or up to the first that has to wait.
  /// No capture may be open, whose streams could have used them.
  void settle(bool all) {
    for (auto next = pending_.begin(); next != pending_.end();) {
      const auto item = next++;
      item->uses.fence(contexts_);
      if (item->uses.have_ended()) {
        vacate(*item);
        pending_.erase(item);
      } else if (!all) {
        return;
      }
    }
  }

  [[nodiscard]] bool has_pending() const noexcept { return !pending_.empty(); }
  [[nodiscard]] bool has_idle() const {
    return std::any_of(arenas_.begin(), arenas_.end(), [](auto& entry) { return entry.second->has_idle(); });
  }
  [[nodiscard]] bool empty() const noexcept {
    return std::all_of(arenas_.begin(), arenas_.end(), [](auto& entry) { return entry.second->empty(); });
  }

  /// Follows a wait for the device.
  void release_idle() {
    for (auto& [key, item] : arenas_) item->release_idle();
  }

  [[nodiscard]] std::vector<void*> live_blocks() const {
    std::vector<void*> result;
    result.reserve(live_.size());
    for (const auto& [address, item] : live_) result.push_back(pointer_to(address));
    return result;
  }

  [[nodiscard]] std::shared_ptr<pool_checkpoint> save() const {
    auto saved = std::make_shared<pool_checkpoint>();
    saved->pool = id;
    for (const auto& [address, item] : live_) saved->blocks.push_back(item);
    return saved;
  }

  /// False if not all of its blocks' memory is free. Nothing has then changed.
  bool restore(const pool_checkpoint& saved) {
    for (const placed_block& item : saved.blocks) {
      if (!arena_for(item.arena_key).can_occupy(item.place)) return false;
    }
    for (const placed_block& item : saved.blocks) occupy(item);
    return true;
  }

 private:
  struct block : placed_block {
    stream_uses uses;
  };

  static std::size_t size_of(const request& wanted) noexcept {
    return detail::round_up(std::min(wanted.bytes, SIZE_MAX / 2), 512);
  }
  static std::pair<CUstream, bool> key_for(const request& wanted) noexcept {
    return {wanted.stream.handle, is_small(wanted.bytes)};
  }

  arena& arena_for(std::pair<CUstream, bool> key) {
    auto found = arenas_.find(key);
    if (found != arenas_.end()) return *found->second;
    const segment_label label{id, key.first, key.second, pages_ == nullptr};
    std::unique_ptr<arena> made;
    if (pages_ != nullptr) {
      made = std::make_unique<paged_arena>(pool_, label, *pages_);
    } else {
      made = std::make_unique<fixed_arena>(pool_, label, source_, splits_segments);
    }
    return *arenas_.emplace(key, std::move(made)).first->second;
  }

  std::optional<receipt> take(const request& wanted, const std::optional<placement>& place) {
    if (!place) return std::nullopt;
    return occupy({key_for(wanted), *place, wanted.bytes, wanted.site});
  }

  receipt occupy(const placed_block& item) {
    const extent span = item.place.span;
    arenas_.at(item.arena_key)->occupy(item.place);
    live_.emplace(span.base, block{item, {}});
    block_entry entry{span.size, item.requested, item.arena_key.first, id};
    entry.in_arena = true;
    return pool_.books().add_block(span.base, entry, item.site);
  }

  void vacate(const block& item) {
    pool_.books().end_free(item.place.span.base);
    arenas_.at(item.arena_key)->vacate(item.place);
  }

  framework_pool& pool_;
  primary_contexts& contexts_;
  detail::page_map* const pages_;
  const std::shared_ptr<segment_source> source_;
  std::map<std::pair<CUstream, bool>, std::unique_ptr<arena>> arenas_;
  std::map<CUstream, unsigned long long> stream_ids_;
  std::map<std::uintptr_t, block> live_;
  std::list<block> pending_;  ///< Oldest first.
};

}  // namespace cupool::python
