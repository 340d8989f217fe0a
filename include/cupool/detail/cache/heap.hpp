// The allocation algorithm: split, merge and move. It knows nothing of CUDA and takes no lock.
#pragma once

#include <array>
#include <cupool/detail/cache/block_table.hpp>
#include <cupool/detail/cache/free_index.hpp>
#include <utility>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// The block freed last waits unmerged in a stash, since its size is often asked for next. Call `settle`
/// before anything but `take`, `find_live` and the counters.
class heap {
 public:
  using idle_list = list<segment, &segment::among_idle>;
  using segment_list = list<segment, &segment::among_owned>;

  explicit heap(record_depot& depot) : table_{depot} {}

  /// Null if no free block fits. `size` is a multiple of the granule.
  CUPOOL_INLINE block* take(std::size_t size) {
    if (stash_ != nullptr && stash_->live_size() == size) return &hand_out(*std::exchange(stash_, nullptr));
    settle();
    free_index& index = index_of(kind_for(size));
    block* const found = index.find(size);
    if (CUPOOL_UNLIKELY(found == nullptr)) return nullptr;
    table_.reserve(1);
    index.remove(*found);
    return &carve(index, *found, size);
  }

  CUPOOL_NOINLINE block* take(std::size_t size, std::size_t alignment) {
    if (alignment <= granule) return take(size);
    settle();
    block* const found = best_fit(size, alignment);
    return found != nullptr ? &take_from(*found, size, alignment) : nullptr;
  }

  [[nodiscard]] block* best_fit(std::size_t size, std::size_t alignment) noexcept {
    const std::size_t padded = padded_size(size, alignment);
    const free_index& index = index_of(kind_for(padded));
    block* const tight = index.find(size);
    return tight == nullptr || tight->has_room(size, alignment) ? tight : index.find(padded);
  }

  /// `source` must have room.
  block& take_from(block& source, std::size_t size, std::size_t alignment) {
    table_.reserve(2);
    free_index& index = index_of(source.home->kind);
    index.remove(source);
    const std::size_t gap = round_up(source.address, alignment) - source.address;
    if (gap == 0) return carve(index, source, size);
    block& aligned = split(source, gap);
    index.insert(source);
    return carve(index, aligned, size);
  }

  [[nodiscard]] CUPOOL_INLINE block* find_live(std::uintptr_t address) noexcept {
    block* const found = table_.find(address);
    return found != stash_ ? found : nullptr;
  }

  /// The live block that has `address`, which lies in `home`, or null.
  [[nodiscard]] block* find_live_around(segment& home, std::uintptr_t address) {
    block* item = table_.find(address);
    if (item == nullptr && home.used <= longest_walk) {
      item = home.find_block([&](const block& b) { return address - b.address < b.size; });
    } else if (item == nullptr) {
      if (home.starts == nullptr) index_starts(home);
      if (const auto start = home.starts->at_or_below(home.granules_below(address))) {
        item = table_.find(home.base + *start * granule);
      }
    }
    const bool inside =
        item != nullptr && item->state == block::status::live && address - item->address < item->live_size();
    return inside ? item : nullptr;
  }

  /// Frees a live block for reuse by this heap.
  CUPOOL_INLINE void stash(block& item) noexcept {
    live_bytes_ -= item.live_size();
    stash_ = &item;
    __builtin_prefetch(item.lower);
    __builtin_prefetch(item.upper);
  }

  CUPOOL_INLINE void settle() noexcept {
    if (stash_ == nullptr) return;
    delist(*stash_);
    release(*std::exchange(stash_, nullptr));
  }

  /// Frees a live block, but keeps it from reuse until `release`.
  void hold_back(block& item) noexcept {
    live_bytes_ -= item.live_size();
    delist(item);
    item.state = block::status::held;
  }

  /// Keeps an idle segment from reuse until `release` of its block, or `remove`.
  void hold_back(segment& idle) noexcept {
    if (idle.kind != segment_kind::dedicated) index_of(idle.kind).remove(idle.first());
    idle.first().state = block::status::held;
    use(idle);
  }

  /// Returns `item` to this heap and merges it with its free neighbours.
  CUPOOL_INLINE void release(block& item) noexcept {
    segment& home = *item.home;
    block* merged = &item;
    if (CUPOOL_LIKELY(home.kind != segment_kind::dedicated)) {
      free_index& index = index_of(home.kind);
      if (item.upper->state == block::status::free) {
        index.remove(*item.upper);
        absorb_upper(item);
      }
      if (item.lower->state == block::status::free) {
        merged = item.lower;
        index.remove(*merged);
        absorb_upper(*merged);
      }
      index.insert(*merged);
    }
    merged->state = block::status::free;
    if (--home.used == 0) enter_idle(home);
  }

  /// Takes on a new segment and hands out its first block. Cannot fail after `prepare_to_add`.
  block& add(segment& fresh, std::size_t size, std::size_t alignment) {
    own(fresh);
    block& whole = table_.new_record();
    whole = {fresh.base, fresh.size, &fresh.edge, &fresh.edge, nullptr, nullptr, &fresh};
    fresh.edge.lower = fresh.edge.upper = &whole;
    enter_idle(fresh);
    if (fresh.kind == segment_kind::dedicated) {
      whole.address = round_up(fresh.base, alignment);
      whole.size = size;
      return carve(indexes_[0], whole, size);
    }
    whole.state = block::status::free;
    index_of(fresh.kind).insert(whole);
    return take_from(whole, size, alignment);
  }

  void prepare_to_add() { table_.reserve(3); }

  /// Forgets a segment whose only block is held.
  void remove(segment& gone) noexcept {
    table_.recycle(gone.first());
    disown(gone);
  }

  /// Moves a segment here with all its blocks. The work of its stamp must have ended.
  void adopt(segment& moved) {
    heap& from = *moved.owner;
    std::size_t records = 0;
    moved.for_each_block([&](block&) { ++records; });
    table_.expect(records);

    if (moved.used == 0) from.leave_idle(moved);
    from.disown(moved);
    moved.for_each_block([&](block& item) {
      if (item.state == block::status::live) {
        from.table_.remove(item);
        from.live_bytes_ -= item.live_size();
        table_.insert(item);
        live_bytes_ += item.live_size();
      } else if (item.state == block::status::free && moved.kind != segment_kind::dedicated) {
        from.index_of(moved.kind).remove(item);
        index_of(moved.kind).insert(item);
      }
    });
    from.table_.forget(records);
    moved.stamp = 0;
    own(moved);
    if (moved.used == 0) enter_idle(moved);
  }

  [[nodiscard]] std::uint64_t epoch() const noexcept { return epoch_; }

  /// Returns the epoch that it ends.
  std::uint64_t end_epoch() noexcept {
    unfenced_idle_bytes_ = 0;
    return epoch_++;
  }

  /// The size of the idle segments that are stamped with the current epoch.
  [[nodiscard]] std::size_t unfenced_idle_bytes() const noexcept { return unfenced_idle_bytes_; }
  [[nodiscard]] std::size_t live_bytes() const noexcept { return live_bytes_; }
  [[nodiscard]] std::uint64_t allocations() const noexcept { return allocations_; }
  [[nodiscard]] std::size_t owned_bytes(segment_kind kind) const noexcept {
    return owned_bytes_[static_cast<std::size_t>(kind)];
  }
  [[nodiscard]] const idle_list& idle_segments() const noexcept { return idle_; }
  [[nodiscard]] const segment_list& segments() const noexcept { return segments_; }

 private:
  /// A segment with no more blocks in use than this is searched without an index.
  static constexpr std::size_t longest_walk = 32;

  static void index_starts(segment& home) {
    home.starts = std::make_unique<start_index>(home.size / granule);
    home.for_each_block([&](const block& item) {
      if (item.state == block::status::live) home.starts->insert(home.granules_below(item.address));
    });
  }

  CUPOOL_INLINE void enlist(block& item) noexcept {
    table_.insert(item);
    if (CUPOOL_UNLIKELY(item.home->starts != nullptr))
      item.home->starts->insert(item.home->granules_below(item.address));
  }

  CUPOOL_INLINE void delist(block& item) noexcept {
    table_.remove(item);
    if (CUPOOL_UNLIKELY(item.home->starts != nullptr))
      item.home->starts->erase(item.home->granules_below(item.address));
  }

  CUPOOL_INLINE free_index& index_of(segment_kind kind) noexcept {
    return indexes_[static_cast<std::size_t>(kind)];
  }

  CUPOOL_INLINE block& hand_out(block& item) noexcept {
    live_bytes_ += item.live_size();
    ++allocations_;
    return item;
  }

  /// `item` is in no bin. What it has beyond `size` and the spacing goes to `index`.
  CUPOOL_INLINE block& carve(free_index& index, block& item, std::size_t size) noexcept {
    const std::size_t spaced = round_up(size, block_spacing);
    if (item.size > spaced) index.insert(split(item, spaced));
    item.padded = item.size != size;
    item.state = block::status::live;
    enlist(item);
    use(*item.home);
    return hand_out(item);
  }

  /// Cuts `item` down to `size` and returns the rest, free but in no bin.
  CUPOOL_INLINE block& split(block& item, std::size_t size) noexcept {
    block& rest = table_.new_record();
    rest.address = item.address + size;
    rest.size = item.size - size;
    rest.lower = &item;
    rest.upper = item.upper;
    rest.home = item.home;
    rest.holds = 0;
    rest.state = block::status::free;
    item.upper->lower = &rest;
    item.upper = &rest;
    item.size = size;
    return rest;
  }

  CUPOOL_INLINE void absorb_upper(block& item) noexcept {
    block& upper = *item.upper;
    item.size += upper.size;
    item.upper = upper.upper;
    upper.upper->lower = &item;
    table_.recycle(upper);
  }

  CUPOOL_INLINE void use(segment& home) noexcept {
    if (home.used++ == 0) leave_idle(home);
  }

  void enter_idle(segment& home) noexcept {
    idle_.push_back(home);
    if (home.stamp == epoch_) unfenced_idle_bytes_ += home.size;
  }

  void leave_idle(segment& home) noexcept {
    idle_.remove(home);
    if (home.stamp == epoch_) unfenced_idle_bytes_ -= home.size;
  }

  void own(segment& item) noexcept {
    item.owner = this;
    segments_.push_back(item);
    owned_bytes_[static_cast<std::size_t>(item.kind)] += item.size;
  }

  void disown(segment& item) noexcept {
    segments_.remove(item);
    owned_bytes_[static_cast<std::size_t>(item.kind)] -= item.size;
  }

  block* stash_ = nullptr;
  std::size_t live_bytes_ = 0;
  std::uint64_t allocations_ = 0;
  std::uint64_t epoch_ = 1;
  std::size_t unfenced_idle_bytes_ = 0;
  block_table table_;
  idle_list idle_;
  segment_list segments_;
  std::array<std::size_t, 3> owned_bytes_{};
  std::array<free_index, 2> indexes_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
