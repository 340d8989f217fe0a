// Every block and segment of one framework pool, with its private pools: the source of PyTorch's statistics,
// snapshots and history.
#pragma once

#include <atomic>
#include <mutex>
#include <set>
#include <src/pool/access.hpp>

#include "block_index.hpp"
#include "blocking.hpp"

namespace cupool::python {

/// PyTorch's line between its two sizes of block, which is also the cache's.
constexpr bool is_small(std::size_t bytes) noexcept { return bytes <= detail::mebibyte; }

struct block_entry {
  std::size_t size = 0, requested = 0;
  CUstream stream = nullptr;
  pool_id pool = no_private_pool;
  bool in_arena = false;   ///< Otherwise it is the cache's.
  bool is_tensor = false;  ///< The PyTorch backend will get its free.
  // These four are for `loose_blocks`.
  bool stream_lasts = false;
  bool in_anchor = false;
  unsigned long long stream_id = 0;
  std::uint64_t born = 0;
  bool has_other_streams = false;
  bool pending = false;  ///< Freed, but still active.
};

/// Thread-safe. Its lock comes after the pool's mutex, so it never calls the pool while it holds it.
class inventory final : public detail::segment_observer {
 public:
  struct found_block {
    std::uintptr_t address;
    block_entry entry;
    call_site site;
  };

  struct freed_block {
    block_entry entry;
    receipt totals;
  };

  struct totals {
    counter live, reserved;
    std::size_t in_arenas;  ///< Of the reserved bytes.
    std::uint64_t allocations;
    std::size_t peak_on_device;  ///< Without what has overflowed or sleeps.
  };

  std::atomic<listener*> audience{nullptr};

  explicit inventory(int device) noexcept : device_{device} {}

  receipt add_block(std::uintptr_t address, const block_entry& entry, const call_site& site = {}) {
    const std::lock_guard lock{mutex_};
    if (!lingering_.empty()) finish_lingering_in({address, entry.size});
    blocks_.insert(address) = {entry, site};
    ++allocations_;
    count_live(entry, +1);
    count_active(entry, +1);
    announce(event::kind::allocated, address, entry, site);
    return receipt_for(address, entry);
  }

  /// Empty unless a live block starts there. An arena's block stays active until `end_free`, and one that
  /// other streams have used until its memory is seen to be free.
  std::optional<freed_block> begin_free(std::uintptr_t address, const call_site& site = {}) {
    const std::lock_guard lock{mutex_};
    block* const found = blocks_.find(address);
    if (found == nullptr || found->pending) return std::nullopt;
    block& item = *found;
    if (site != nullptr) item.site = site;
    item.pending = true;
    count_live(item, -1);
    announce(event::kind::free_requested, address, item, item.site);
    const freed_block result{item, receipt_for(address, item)};
    if (!item.in_arena && item.has_other_streams) lingering_.insert(address);
    if (!item.in_arena && !item.has_other_streams) finish(address, item);
    return result;
  }

  /// Of a block that is active.
  pool_id pool_of(std::uintptr_t address) {
    const std::lock_guard lock{mutex_};
    return blocks_.find(address)->pool;
  }

  void end_free(std::uintptr_t address) {
    const std::lock_guard lock{mutex_};
    finish(address, *blocks_.find(address));
  }

  /// For a block that other streams have used, if the cache will not show when they are done.
  void end_lingering(std::uintptr_t address) {
    const std::lock_guard lock{mutex_};
    finish_lingering_in({address, 1});
  }

  /// Ends the frees that the cache has completed. Unless `now`, it waits until they have doubled in number.
  void settle(const detail::pool_access& pool, bool now) {
    std::unique_lock lock{mutex_};
    if (lingering_.empty() || (!now && lingering_.size() <= 2 * unsettled_)) return;
    std::vector<std::uintptr_t> ended{lingering_.begin(), lingering_.end()};
    lock.unlock();
    const auto is_taken = [&](std::uintptr_t address) { return pool.is_taken(pointer_to(address)); };
    ended.erase(std::remove_if(ended.begin(), ended.end(), is_taken), ended.end());
    lock.lock();
    for (const std::uintptr_t address : ended) finish_lingering_in({address, 1});
    unsettled_ = lingering_.size();
  }

  /// The live block around `address`. It counts as used on `stream`, if one is given and is not its own.
  std::optional<found_block> find_block(std::uintptr_t address, std::optional<CUstream> stream = {}) {
    const std::lock_guard lock{mutex_};
    const auto [found, start] = blocks_.find_around(address);
    if (found == nullptr || found->pending) return std::nullopt;
    if (stream && *stream != found->stream) found->has_other_streams = true;
    return found_block{start, *found, found->site};
  }

  /// `address` lies in a live block.
  std::pair<extent, segment_label> find_segment(std::uintptr_t address) {
    const std::lock_guard lock{mutex_};
    const auto& [base, item] = *entry_around(segments_.all(), address);
    return {{base, item.size}, item.label};
  }

  void add_arena_segment(extent span, const segment_label& label) {
    const std::lock_guard lock{mutex_};
    in_arenas_ += span.size;
    add_segment(span, label);
  }

  void remove_arena_segment(extent span) {
    const std::lock_guard lock{mutex_};
    in_arenas_ -= span.size;
    remove_segment(span);
  }

  // The cache's segments change streams, and so are labelled with none.
  void added(extent span, bool for_small_blocks) noexcept override {
    const std::lock_guard lock{mutex_};
    add_segment(span, {no_private_pool, nullptr, for_small_blocks});
  }

  void removed(extent span) noexcept override {
    const std::lock_guard lock{mutex_};
    remove_segment(span);
  }

  void repurposed(extent span, bool for_small_blocks) noexcept override {
    const std::lock_guard lock{mutex_};
    const std::pair from_driver{figures_.reserved_bytes.all, figures_.acquisitions};
    remove_segment(span);
    add_segment(span, {no_private_pool, nullptr, for_small_blocks});
    std::tie(figures_.reserved_bytes.all, figures_.acquisitions) = from_driver;
  }

  void count_off_device(std::ptrdiff_t change) noexcept override {
    const std::lock_guard lock{mutex_};
    figures_.on_device.change(-change);
  }

  void count(std::int64_t figures::* occurrences) {
    const std::lock_guard lock{mutex_};
    ++(figures_.*occurrences);
  }

  totals read_totals() {
    const std::lock_guard lock{mutex_};
    return {figures_.live_bytes.all, figures_.reserved_bytes.all, in_arenas_, allocations_,
            static_cast<std::size_t>(figures_.on_device.peak)};
  }

  /// Runs `use(figures, segments, blocks)` while nothing else can change them.
  template <class Use>
  auto open(Use use) {
    const std::lock_guard lock{mutex_};
    return use(figures_, segments_.all(), blocks_.sorted());
  }

  /// Only inside `open`, and for one reader: where blocks or segments have come or gone since its last call.
  std::vector<extent> take_changes(std::size_t room) { return changes_.take(room); }

  /// For `open`'s callers too.
  void announce(const event& news) const noexcept {
    if (listener* const hearer = audience.load(std::memory_order_relaxed)) hearer->hear(device_, news);
  }

  struct block : block_entry {
    call_site site;
  };
  using block_map = block_index<block>::sorted_map;

 private:
  void announce(event::kind what, std::uintptr_t address, const block_entry& entry,
                const call_site& site) const noexcept {
    announce({what, address, entry.requested, {entry.pool, entry.stream}, site});
  }

  [[nodiscard]] receipt receipt_for(std::uintptr_t address, const block_entry& entry) const noexcept {
    return {pointer_to(address), device_, entry.size,
            static_cast<std::size_t>(figures_.live_bytes.all.current),
            static_cast<std::size_t>(figures_.reserved_bytes.all.current)};
  }

  void count_live(const block_entry& entry, std::int64_t sign) noexcept {
    const bool small = is_small(entry.requested);
    figures_.live_blocks.change(small, sign);
    figures_.live_bytes.change(small, sign * static_cast<std::int64_t>(entry.size));
  }

  void count_active(const block_entry& entry, std::int64_t sign) noexcept {
    const bool small = is_small(entry.requested);
    figures_.active_blocks.change(small, sign);
    figures_.active_bytes.change(small, sign * static_cast<std::int64_t>(entry.size));
    figures_.requested_bytes.change(small, sign * static_cast<std::int64_t>(entry.requested));
  }

  void finish(std::uintptr_t address, block& freed) noexcept {
    count_active(freed, -1);
    announce(event::kind::free_completed, address, freed, freed.site);
    freed.site = nullptr;
    blocks_.erase(address);
  }

  void finish_lingering_in(extent span) noexcept {
    auto next = lingering_.lower_bound(span.base);
    if (next != lingering_.begin() && *std::prev(next) + blocks_.find(*std::prev(next))->size > span.base)
      --next;
    for (; next != lingering_.end() && *next < span.end(); next = lingering_.erase(next))
      finish(*next, *blocks_.find(*next));
  }

  void add_segment(extent span, const segment_label& label) {
    changes_.note(span);
    figures_.segments.change(label.small, segments_.add(span, label));
    count_reserved(label, static_cast<std::int64_t>(span.size));
    figures_.acquisitions.change(+1);
    announce({event::kind::segment_added, span.base, span.size, label, {}});
  }

  void remove_segment(extent span) {
    finish_lingering_in(span);
    const segment_label label = entry_around(segments_.all(), span.base)->second.label;
    announce({event::kind::segment_removed, span.base, span.size, label, {}});
    changes_.note(span);
    figures_.segments.change(label.small, segments_.remove(span));
    count_reserved(label, -static_cast<std::int64_t>(span.size));
    figures_.acquisitions.change(-1);
  }

  void count_reserved(const segment_label& label, std::int64_t by) {
    figures_.reserved_bytes.change(label.small, by);
    figures_.on_device.change(by);
    if (label.pool == no_private_pool) return;
    auto& pools = figures_.reserved_by_pool;
    auto found = std::find_if(pools.rbegin(), pools.rend(), [&](auto& of) { return of.first == label.pool; });
    (found != pools.rend() ? *found : pools.emplace_back(label.pool, counters{}))
        .second.change(label.small, by);
  }

  const int device_;
  std::mutex mutex_;
  figures figures_;
  segment_map segments_;
  change_log changes_;
  block_index<block> blocks_{changes_};
  std::set<std::uintptr_t> lingering_;  ///< The cache's pending blocks.
  std::size_t unsettled_ = 0;
  std::size_t in_arenas_ = 0;
  std::uint64_t allocations_ = 0;
};

}  // namespace cupool::python
