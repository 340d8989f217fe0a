// One of PyTorch's private pools: a MemPool, or the memory of the graphs that were captured with one `pool=`.
//
// PyTorch promises more than a capture in the cache gets: a later graph reuses what an earlier one has freed,
// and a checkpoint brings blocks back at their old addresses.
#pragma once

#include <list>
#include <src/order/ancestry.hpp>
#include <thread>

#include "engine_state.hpp"
#include "overflow_arena.hpp"
#include "paged_arena.hpp"
#include "streams.hpp"

namespace cupool::python {

/// A handle of the per-thread stream means another stream on each thread.
struct stream_name {
  CUstream handle;
  std::thread::id thread = handle == CU_STREAM_PER_THREAD ? std::this_thread::get_id() : std::thread::id{};

  friend bool operator<(const stream_name& a, const stream_name& b) noexcept {
    return std::tie(a.handle, a.thread) < std::tie(b.handle, b.thread);
  }
};

enum class arena_kind { paged, fixed, overflow };

struct arena_name {
  stream_name stream;
  bool small;
  arena_kind kind;
  region* within;

  friend bool operator<(const arena_name& a, const arena_name& b) noexcept {
    return std::tie(a.stream, a.small, a.kind, a.within) < std::tie(b.stream, b.small, b.kind, b.within);
  }
};

struct arena_request : request {
  region* within;
  bool overflows = false;  ///< It has found no room on the device.
};

struct placed_block {
  arena_name arena_key;
  placement place;
  std::size_t requested;
  call_site site;
};

struct pool_checkpoint final : checkpoint {
  pool_id pool;
  std::vector<placed_block> blocks;
};

enum class segments { fixed, on_pages_unless_fixed };

/// Needs the lock of `private_pools`.
class private_pool {
 public:
  const pool_id id;
  int references = 0;
  /// The number of the latest capture that was its own, or zero.
  std::uint64_t last_capture = 0;
  /// Of the graphs that were captured since it last had no reference. Null if there are none.
  graph_end graphs_gone;
  bool serves_shortages = false;
  bool splits_segments = true;

  /// Its fixed segments come from `source`, or if that is null from `cudaMalloc`.
  private_pool(framework_pool& pool, engine_state& shared, pool_id name, segments kind,
               std::shared_ptr<segment_source> source) noexcept
      : id{name}, pool_{pool}, shared_{shared}, kind_{kind}, source_{std::move(source)} {}

  void drop_reference() noexcept {
    if (--references == 0 && graphs_gone) *std::exchange(graphs_gone, nullptr) = true;
  }

  /// A new stream with an old one's handle gets its arenas, but is not ordered after its work. Says whether
  /// `stream` is such a one, so that the caller must wait for the device and then call `accept`.
  [[nodiscard]] bool is_newcomer(CUstream handle, unsigned long long stream_id) const {
    const auto known = stream_ids_.find({handle});
    return known != stream_ids_.end() && known->second != stream_id;
  }
  void accept(CUstream handle, unsigned long long stream_id) { stream_ids_[{handle}] = stream_id; }

  /// Empty if no free block fits.
  std::optional<receipt> reuse(const arena_request& wanted) {
    const auto found = arenas_.find(key_for(wanted));
    if (found == arenas_.end()) return std::nullopt;
    return take(wanted, found->second->find(size_of(wanted), address_of(wanted.address)));
  }

  /// Empty if there is no room.
  std::optional<receipt> grow(const arena_request& wanted) {
    if (wanted.bytes > detail::largest_request) return std::nullopt;
    return take(wanted, arena_for(key_for(wanted)).grow(size_of(wanted)));
  }

  void record_stream(std::uintptr_t address, torch_stream stream) {
    live_.at(address).uses.add(shared_.contexts, stream);
  }

  void note_birth(std::uintptr_t address, std::uint64_t capture) { live_.at(address).born_in = capture; }
  /// The number of a live block's capture. It is above all others if there was none.
  [[nodiscard]] std::uint64_t birth_of(std::uintptr_t address) const { return live_.at(address).born_in; }

  /// Follows the inventory's `begin_free`. The graphs of `borrowers` may use the block for as long as they
  /// last.
  void free(std::uintptr_t address, std::vector<pool_id> borrowers) {
    block item = std::move(live_.extract(address).mapped());
    item.uses.fence(shared_.contexts);
    borrowers.empty() ? retire(std::move(item)) : lent_.push_back({std::move(item), std::move(borrowers)});
  }

  /// Comes just before the free of a block from the capture that is open.
  void note_captured_uses(std::uintptr_t address) {
    block& item = live_.at(address);
    item.captured = item.uses.position(shared_.contexts);
  }

  /// Takes back the blocks of a capturing stream whose other streams it has since waited for. Says whether
  /// there were any.
  bool settle_in_capture(torch_stream stream) {
    const detail::stream_identity here = detail::identify(stream_scope{shared_.contexts, stream}.get());
    if (!here.capturing()) return false;
    detail::ancestry before{here.position, detail::ancestry::of::any_stream};
    const std::size_t waiting = pending_.size();
    pending_.remove_if([&](const block& item) {
      const bool is_over = item.captured && item.captured->capture == here.id &&
                           item.arena_key.stream.handle == stream.handle &&
                           covers_ends(before, item.captured->ends);
      if (is_over) vacate(item);
      return is_over;
    });
    return pending_.size() != waiting;
  }

  /// Takes back the blocks that other streams have finished with: all, or up to the first that has to wait.
  /// No capture may be open, whose streams could have used them.
  void settle(bool all) {
    for (auto next = pending_.begin(); next != pending_.end();) {
      const auto item = next++;
      item->uses.fence(shared_.contexts);
      if (item->uses.have_ended()) {
        vacate(*item);
        pending_.erase(item);
      } else if (!all) {
        return;
      }
    }
  }

  /// Whether `take_back` would find a block.
  template <class IsGone>
  [[nodiscard]] bool has_unused_loans(IsGone is_gone) const {
    return std::any_of(lent_.begin(), lent_.end(),
                       [&](const lent_block& item) { return item.is_unused(is_gone); });
  }

  /// Takes back the blocks whose borrowers are gone.
  template <class IsGone>
  void take_back(IsGone is_gone) {
    for (auto next = lent_.begin(); next != lent_.end();) {
      const auto item = next++;
      if (!item->is_unused(is_gone)) continue;
      retire(std::move(*item));
      lent_.erase(item);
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
    for (arena* item : by_age_) item->release_idle();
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
    std::uint64_t born_in = UINT64_MAX;
    std::optional<captured_uses> captured{};
  };

  struct lent_block : block {
    std::vector<pool_id> borrowers;

    template <class IsGone>
    [[nodiscard]] bool is_unused(IsGone is_gone) const {
      return std::all_of(borrowers.begin(), borrowers.end(), is_gone);
    }
  };

  /// A stream's next work may start while its last kernel runs, but the block is in use until that ends.
  static bool covers_ends(detail::ancestry& before, detail::frontier points) {
    for (detail::graph_point& point : points) point.reached = detail::progress::ended;
    return before.covers(points);
  }

  static std::size_t size_of(const arena_request& wanted) noexcept {
    return detail::round_up(std::min(wanted.bytes, SIZE_MAX / 2), 512);
  }
  [[nodiscard]] arena_name key_for(const arena_request& wanted) const noexcept {
    const bool is_fixed = wanted.fixed || kind_ == segments::fixed || wanted.within->pages() == nullptr;
    const arena_kind kind = is_fixed           ? arena_kind::fixed
                            : wanted.overflows ? arena_kind::overflow
                                               : arena_kind::paged;
    return {{wanted.stream.handle}, is_small(wanted.bytes), kind, wanted.within};
  }

  arena& arena_for(const arena_name& key) {
    auto found = arenas_.find(key);
    if (found != arenas_.end()) return *found->second;
    const segment_label label{id, key.stream.handle, key.small, key.kind == arena_kind::fixed};
    std::unique_ptr<arena> made;
    if (key.kind == arena_kind::overflow) {
      made = std::make_unique<overflow_arena>(pool_, *key.within, label);
    } else if (key.kind == arena_kind::paged) {
      made = std::make_unique<paged_arena>(pool_, *key.within, label);
    } else {
      made = std::make_unique<fixed_arena>(pool_, *key.within, label,
                                           source_ ? source_ : shared_.calls.runtime, splits_segments);
    }
    by_age_.reserve(by_age_.size() + 1);
    return *by_age_.emplace_back(arenas_.emplace(key, std::move(made)).first->second.get());
  }

  std::optional<receipt> take(const arena_request& wanted, const std::optional<placement>& place) {
    if (!place) return std::nullopt;
    return occupy({key_for(wanted), *place, wanted.bytes, wanted.site});
  }

  receipt occupy(const placed_block& item) {
    const extent span = item.place.span;
    arenas_.at(item.arena_key)->occupy(item.place);
    live_.emplace(span.base, block{item, {}});
    block_entry entry{span.size, item.requested, item.arena_key.stream.handle, id};
    entry.in_arena = true;
    return pool_.books().add_block(span.base, entry, item.site);
  }

  void retire(block&& item) { item.uses.any() ? pending_.push_back(std::move(item)) : vacate(item); }

  void vacate(const block& item) {
    pool_.books().end_free(item.place.span.base);
    arenas_.at(item.arena_key)->vacate(item.place);
  }

  framework_pool& pool_;
  engine_state& shared_;
  const segments kind_;
  const std::shared_ptr<segment_source> source_;
  std::map<arena_name, std::unique_ptr<arena>> arenas_;
  std::vector<arena*> by_age_;  ///< Unlike the streams' handles, this order is the same on every rank.
  std::map<stream_name, unsigned long long> stream_ids_;
  std::map<std::uintptr_t, block> live_;
  std::list<block> pending_;  ///< Oldest first.
  std::list<lent_block> lent_;
};

}  // namespace cupool::python
