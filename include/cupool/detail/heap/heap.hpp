// The allocation algorithm: split, merge and move. It knows nothing of CUDA and takes no lock.
#pragma once

#include <array>
#include <cupool/detail/heap/block_table.hpp>
#include <cupool/detail/heap/free_index.hpp>
#include <utility>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// The block freed last waits unmerged in a stash, since its size is often asked for next. Call `settle`
/// before anything but `take`, `find_live` and the counters.
///
/// The heap gives stamps no meaning. It only promises that no byte's stamp gets older until its segment
/// leaves.
class heap {
 public:
  using idle_list = list<segment, &segment::among_idle>;
  using segment_list = list<segment, &segment::among_owned>;

  explicit heap(record_depot& depot, std::uint64_t first_stamp = 1) : stamp_{first_stamp}, table_{depot} {}

  /// For a heap that has no hits, and only finished memory. Cutting its runs then costs the same at any size.
  void keep_no_zone_stamps() noexcept { keeps_zone_stamps_ = false; }

  /// `take` leaves a block in a run whole that is larger than the request by more than one in so many parts.
  /// With zero, it cuts any.
  void set_thrift(std::uint8_t parts) noexcept { thrift_ = parts; }

  /// Null if no free block fits. `size` is a multiple of the granule. A large segment fits only a request of
  /// its own size; `best_fit` and `take_from` can split it.
  CUPOOL_INLINE block* take(std::size_t size) {
    CUPOOL_ASSERT(size != 0 && size % granule == 0);
    if (stash_ != nullptr && stash_->live_size() == size) return &hand_out(*std::exchange(stash_, nullptr));
    settle();
    const segment_kind kind = kind_for(size);
    free_index& index = index_of(kind);
    block* const found = kind == segment_kind::small   ? index.find(size)
                         : kind == segment_kind::large ? index.find_exact(size)
                                                       : index.find_tightest(size);
    if (CUPOOL_UNLIKELY(found == nullptr ||
                        (thrift_ != 0 && kind == segment_kind::run && found->size > size + size / thrift_)))
      return nullptr;
    table_.reserve(1);
    index.remove(*found);
    return &carve(index, *found, size);
  }

  CUPOOL_SLOW_PATH block* take(std::size_t size, std::size_t alignment);

  /// The free block in a segment of `kind` that suits the request best, or null.
  [[nodiscard]] block* best_fit(segment_kind kind, std::size_t size, std::size_t alignment) noexcept;

  block& take_from(block& roomy, std::size_t size, std::size_t alignment);

  [[nodiscard]] CUPOOL_INLINE block* find_live(std::uintptr_t address) noexcept {
    block* const found = table_.find(address);
    return found != stash_ ? found : nullptr;
  }

  /// The live block that has `address`, which lies in `parent`, or null.
  [[nodiscard]] block* find_live_around(segment& parent, std::uintptr_t address);

  /// Frees a live block for reuse by this heap.
  CUPOOL_INLINE void stash(block& item) noexcept {
    CUPOOL_ASSERT(stash_ == nullptr && owns(item) && item.state == block::status::live &&
                  item.hold_count == 0);
    CUPOOL_ASSERT(item.parent->kind != segment_kind::whole);
    live_bytes_ -= item.live_size();
    item.tag = block_tag::none;
    stash_ = &item;
    touch(*item.parent);
    __builtin_prefetch(item.lower);
    __builtin_prefetch(item.upper);
  }

  CUPOOL_INLINE void settle() noexcept {
    if (stash_ == nullptr) return;
    delist(*stash_);
    merge(*std::exchange(stash_, nullptr));
  }

  /// Frees a live block, but keeps it from reuse until `reinstate`.
  void withhold(block& item) noexcept;

  /// Keeps a free block from reuse until `reinstate`.
  void withhold_free(block& item) noexcept;

  /// Keeps an idle segment from reuse until `reinstate` of its block, or `remove`.
  void withhold(segment& idle) noexcept;

  /// The same for a segment that has withheld blocks but no live ones. They become one, which has no hold.
  void withhold_all(segment& unused) noexcept;

  /// Makes a withheld block free, and merges it with its free neighbours.
  void reinstate(block& item) noexcept;

  /// Takes on a new segment and hands out its first block. Cannot fail after `prepare_to_add`.
  block& add(segment& fresh, std::uint64_t stamp, std::size_t size, std::size_t alignment);

  /// For the segment, the gap before an aligned block, and the rest after it.
  void prepare_to_add() { table_.reserve(3); }
  /// The same, after a live block is cut in three.
  void prepare_to_carry() { table_.reserve(6); }

  /// Forgets a segment whose only block is withheld.
  void remove(segment& gone) noexcept;

  /// Moves a segment here with all its blocks, and gives them `stamp`. Both heaps must be settled.
  void adopt(segment& moved, std::uint64_t stamp = 0);

  /// Takes on a run that is all free, with its stamps if this heap keeps any. Needs `prepare_to_add`.
  void add_run(segment& fresh) noexcept;

  /// Gives the blank record `upper` the part of a run from `at`, which is at an end of `roomy`, or inside
  /// it if it is free. If it throws, nothing has changed. It cannot if there is a spare record, and `upper`
  /// has room for the run's stamps.
  void split_run(block& roomy, std::uintptr_t at, segment& upper);

  /// Makes `upper` a part of `lower`, and forgets its record. If it throws, nothing has changed.
  void join_runs(segment& lower, segment& upper);

  /// Gives a live block in a run `size` bytes. False if the free block above it has too few. It cannot shrink
  /// by more than its padding.
  bool extend(block& item, std::size_t size);

  /// Cuts a live block in a run, which has no hold, after `size` bytes. Returns the rest, which is live too.
  block& split_live(block& item, std::size_t size);

  /// Turns an idle run into an ordinary segment, and gives its block.
  block& solidify(segment& idle_run, segment_kind kind) noexcept;

  /// The reverse, for an idle segment that was cut from a run.
  void dissolve(segment& idle) noexcept;

  /// Gives another address to a run of whole zones, which is one withheld block.
  static void relocate(segment& withheld_run, std::uintptr_t base) noexcept;

  /// Visits the free blocks of at least `size` in runs, roughly from the smallest up, until `visit` returns
  /// true. It must not change the heap before that.
  template <class Visit>
  void search_runs(std::size_t size, Visit visit) {
    if (runs_ != 0) index_of(segment_kind::run).search(size, visit);
  }

  [[nodiscard]] std::uint64_t current_stamp() const noexcept { return stamp_; }

  /// A record has room for only the low half of a stamp, so this gives the newest stamp that ends in it. A
  /// very old block can so pass for a newer one, but never the reverse.
  [[nodiscard]] std::uint64_t stamp_of(const block& item) const noexcept { return stamp_ - age_of(item); }

  CUPOOL_INLINE void stamp(block& item) noexcept {
    CUPOOL_ASSERT(owns(item) && item.state != block::status::free);
    item.stamp = static_cast<std::uint32_t>(stamp_);
    if (CUPOOL_UNLIKELY(item.parent->is_run())) stamp_zones(item);
  }

  void stamp_every_block() noexcept;

  void advance_stamp() noexcept {
    ++stamp_;
    idle_or_touched_bytes_ = idle_bytes_;
    touched_bytes_ = stamped_run_bytes_ = 0;
  }

  /// The idle segments, and half of the free bytes in the others that were touched under the current stamp.
  /// Those gaps would be there anyway, so they weigh less. Of runs, the zones that have the current stamp.
  [[nodiscard]] std::size_t kept_bytes() const noexcept {
    return (idle_bytes_ + idle_or_touched_bytes_) / 2 + stamped_run_bytes_;
  }

  /// What `kept_bytes` would be with a live block freed.
  [[nodiscard]] CUPOOL_INLINE std::size_t kept_with(const block& item) const noexcept {
    const segment& parent = *item.parent;
    if (CUPOOL_UNLIKELY(parent.is_run())) return kept_bytes() + unstamped_bytes(item);
    const std::size_t added =
        item.size + (parent.touched == stamp_ ? 0 : parent.free_bytes) + (parent.used == 1 ? parent.size : 0);
    return (idle_bytes_ + idle_or_touched_bytes_ + added) / 2 + stamped_run_bytes_;
  }

  /// The zones of runs that have the current stamp.
  [[nodiscard]] std::size_t stamped_run_bytes() const noexcept { return stamped_run_bytes_; }

  /// The size of the segments that were touched under the current stamp, whether or not they are still here.
  [[nodiscard]] std::size_t touched_bytes() const noexcept { return touched_bytes_; }

  /// Gives each segment in turn. The heap must have one.
  segment& next_segment() noexcept {
    segment& next = segments_.front();
    segments_.push_back(next);
    return next;
  }

  [[nodiscard]] std::size_t runs() const noexcept { return runs_; }
  [[nodiscard]] std::size_t free_run_bytes() const noexcept { return free_run_bytes_; }
  /// Outside runs.
  [[nodiscard]] std::size_t free_bytes() const noexcept { return free_bytes_; }
  [[nodiscard]] std::size_t idle_bytes() const noexcept { return idle_bytes_; }
  [[nodiscard]] std::size_t live_bytes() const noexcept { return live_bytes_; }
  [[nodiscard]] std::uint64_t allocations() const noexcept { return allocations_; }
  [[nodiscard]] std::size_t owned_bytes(segment_kind kind) const noexcept {
    return owned_bytes_[static_cast<std::size_t>(kind)];
  }
  [[nodiscard]] const idle_list& idle_segments() const noexcept { return idle_; }
  [[nodiscard]] const segment_list& segments() const noexcept { return segments_; }

  /// Walks every record, and throws `std::logic_error` with the first rule that is broken.
  void validate() const;

 private:
  [[nodiscard]] bool owns(const block& item) const noexcept { return item.parent->owner == this; }

  [[nodiscard]] CUPOOL_INLINE std::uint32_t age_of(const block& item) const noexcept {
    return static_cast<std::uint32_t>(stamp_) - item.stamp;
  }

  CUPOOL_INLINE void enlist(block& item) noexcept {
    table_.insert(item);
    segment& parent = *item.parent;
    if (CUPOOL_UNLIKELY(parent.starts != nullptr)) parent.starts->insert(parent.granules_below(item.address));
  }

  CUPOOL_INLINE void delist(block& item) noexcept {
    table_.remove(item);
    segment& parent = *item.parent;
    if (CUPOOL_UNLIKELY(parent.starts != nullptr)) parent.starts->erase(parent.granules_below(item.address));
  }

  [[nodiscard]] CUPOOL_INLINE segment_kind kind_for(std::size_t size) const noexcept {
    if (size <= largest_small_block) return segment_kind::small;
    return runs_ != 0                     ? segment_kind::run
           : size <= largest_medium_block ? segment_kind::medium
                                          : segment_kind::large;
  }

  /// No heap has both runs and medium segments.
  static constexpr std::size_t index_number(segment_kind kind) noexcept {
    return static_cast<std::size_t>(kind == segment_kind::run ? segment_kind::medium : kind);
  }

  CUPOOL_INLINE free_index& index_of(segment_kind kind) noexcept {
    CUPOOL_ASSERT(kind != segment_kind::whole);
    return indexes_[index_number(kind)];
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
    return make_live(item, size);
  }

  CUPOOL_INLINE block& make_live(block& item, std::size_t size) noexcept {
    CUPOOL_ASSERT(item.size == size || item.size == size + granule);
    item.padded = item.size != size;
    item.state = block::status::live;
    item.hold_count = 0;
    item.tag = block_tag::none;
    enlist(item);
    count_as_used(item);
    return hand_out(item);
  }

  CUPOOL_INLINE void touch(segment& parent) noexcept {
    if (CUPOOL_LIKELY(parent.touched == stamp_) || parent.is_run()) return;
    parent.touched = stamp_;
    idle_or_touched_bytes_ += parent.free_bytes;
    touched_bytes_ += parent.size;
  }

  /// The zones of a block in a run that lack the current stamp.
  [[nodiscard]] std::size_t unstamped_bytes(const block& item) const noexcept {
    const std::uint64_t* const first = &item.parent->stamps[item.parent->zone_of(item.address)];
    const std::size_t zones = zones_in(item.span());
    return (zones - static_cast<std::size_t>(std::count(first, first + zones, stamp_))) * zone;
  }

  void stamp_zones(const block& item) noexcept {
    const std::size_t renewed = unstamped_bytes(item);
    if (renewed == 0) return;
    stamped_run_bytes_ += renewed;
    std::fill_n(&item.parent->stamps[item.parent->zone_of(item.address)], zones_in(item.span()),
                current_stamp());
  }

  CUPOOL_INLINE void count_as_used(const block& item) noexcept {
    segment& parent = *item.parent;
    if (CUPOOL_UNLIKELY(parent.is_run())) {
      ++parent.used;
      parent.free_bytes -= item.size;
      free_run_bytes_ -= item.size;
      return;
    }
    if (parent.used++ == 0) leave_idle(parent);
    parent.free_bytes -= item.size;
    free_bytes_ -= item.size;
    idle_or_touched_bytes_ -= parent.touched == stamp_ ? item.size : 0;
  }

  CUPOOL_INLINE void count_as_free(const block& item) noexcept {
    segment& parent = *item.parent;
    CUPOOL_ASSERT(!parent.idle());
    if (CUPOOL_UNLIKELY(parent.is_run())) {
      --parent.used;
      parent.free_bytes += item.size;
      free_run_bytes_ += item.size;
      return;
    }
    touch(parent);
    idle_or_touched_bytes_ += item.size;
    parent.free_bytes += item.size;
    free_bytes_ += item.size;
    if (--parent.used == 0) enter_idle(parent);
  }

  /// Cuts `item` down to `size` and returns the rest, free but in no bin.
  CUPOOL_INLINE block& split(block& item, std::size_t size) noexcept {
    block& rest = table_.new_record();
    rest.address = item.address + size;
    rest.size = item.size - size;
    rest.lower = &item;
    rest.upper = item.upper;
    rest.parent = item.parent;
    rest.stamp = item.stamp;
    rest.state = block::status::free;
    item.upper->lower = &rest;
    item.upper = &rest;
    item.size = size;
    return rest;
  }

  /// Makes `item` free, and one with its free neighbours.
  CUPOOL_INLINE void merge(block& item) noexcept {
    free_index& index = index_of(item.parent->kind);
    count_as_free(item);
    block* merged = &item;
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
    merged->state = block::status::free;
  }

  CUPOOL_INLINE void absorb_upper(block& item) noexcept {
    block& upper = *item.upper;
    item.size += upper.size;
    item.stamp = age_of(upper) < age_of(item) ? upper.stamp : item.stamp;
    item.upper = upper.upper;
    upper.upper->lower = &item;
    table_.recycle(upper);
  }

  void enter_idle(segment& parent) noexcept {
    idle_.push_back(parent);
    idle_bytes_ += parent.free_bytes;
  }

  /// Its free bytes stay among the kept ones until the next stamp.
  void leave_idle(segment& parent) noexcept {
    idle_.remove(parent);
    idle_bytes_ -= parent.free_bytes;
    touched_bytes_ += std::exchange(parent.touched, stamp_) != stamp_ ? parent.size : 0;
  }

  /// Takes on a new segment, and gives its one free block, which is in no bin.
  block& open(segment& fresh, extent span, std::uint64_t stamp) noexcept;

  /// Moves `first` and the blocks above it to the end of `to`.
  static void hand_blocks(block& first, segment& to) noexcept;

  void own(segment& item) noexcept {
    item.owner = this;
    item.touched = 0;
    segments_.push_back(item);
    owned_bytes_[static_cast<std::size_t>(item.kind)] += item.size;
    if (item.is_run()) {
      ++runs_;
      free_run_bytes_ += item.free_bytes;
      return;
    }
    free_bytes_ += item.free_bytes;
    if (!item.idle()) return;
    enter_idle(item);
    idle_or_touched_bytes_ += item.free_bytes;
  }

  void disown(segment& item) noexcept {
    segments_.remove(item);
    owned_bytes_[static_cast<std::size_t>(item.kind)] -= item.size;
    if (item.is_run()) {
      --runs_;
      free_run_bytes_ -= item.free_bytes;
      return;
    }
    if (item.idle()) leave_idle(item);
    free_bytes_ -= item.free_bytes;
    idle_or_touched_bytes_ -= item.touched == stamp_ ? item.free_bytes : 0;
  }

  block* stash_ = nullptr;
  std::size_t live_bytes_ = 0;
  std::uint64_t allocations_ = 0;
  std::uint64_t stamp_;
  std::size_t idle_or_touched_bytes_ = 0;  ///< The free bytes of such segments.
  std::size_t touched_bytes_ = 0;
  std::size_t stamped_run_bytes_ = 0;
  std::size_t free_bytes_ = 0;
  std::size_t idle_bytes_ = 0;
  block_table table_;
  std::size_t runs_ = 0;
  std::size_t free_run_bytes_ = 0;
  bool keeps_zone_stamps_ = true;
  std::uint8_t thrift_ = 0;
  idle_list idle_;
  segment_list segments_;
  std::array<std::size_t, 5> owned_bytes_{};
  std::array<free_index, 3> indexes_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
