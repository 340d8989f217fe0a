// The segments that a pool has from its source: their records, their totals and the limits on them.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cupool/detail/heap/block.hpp>
#include <map>

#include "../../base/require.hpp"
#include "../../driver/native_pool.hpp"
#include "../terms.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class segment_store {
 public:
  /// A multimap, so that the records stay sound if a block of a wrapped pool is freed behind cupool's back.
  using map = std::multimap<std::uintptr_t, segment>;

  /// Counts bytes against the capacity during a call to the source, which is made with the mutex released.
  class transit {
   public:
    transit(segment_store& store, std::size_t size) noexcept : store_{store}, size_{size} {
      store.begin_transit(size);
    }
    transit(const transit&) = delete;
    transit& operator=(const transit&) = delete;
    ~transit() { store_.end_transit(size_); }

   private:
    segment_store& store_;
    const std::size_t size_;
  };

  /// `shared`, if there is one, counts the pages of graph groups. They are in no segment, but take room.
  segment_store(const cache_settings& settings, const std::atomic<std::size_t>* shared) noexcept
      : threshold{settings.threshold}, capacity{settings.limit}, settings_{settings}, shared_{shared} {}

  /// The limit on the segments that are not transient.
  std::size_t threshold;
  /// The limit on growth. It is never above `limit`, but can be below what the pool has.
  std::size_t capacity;
  /// Memory that is not the cache's, but counts against its capacity.
  std::size_t charged = 0;
  /// The searches that may add the margin to the capacity. While there are any, so may every other.
  unsigned margin_users = 0;
  std::uint64_t source_calls = 0;
  std::uint64_t refused_mappings = 0;

  /// While runs exceed a threshold that was lowered, all are `one_off`, so that no free in them is a hit.
  bool runs_must_shrink = false;

  /// The pool's `max_pool_size`.
  [[nodiscard]] std::size_t limit() const noexcept { return limit_; }
  /// Whether the source does not enforce it: it has moved, or the source never did.
  [[nodiscard]] bool guards_limit_alone() const noexcept { return guards_limit_alone_; }

  void set_limit(std::size_t bytes) noexcept {
    guards_limit_alone_ = guards_limit_alone_ || bytes != limit_;
    highest_limit_ = std::max(highest_limit_, limit_ = bytes);
    capacity = std::min(limit_, most_growth_);
  }
  void limit_growth(std::size_t bytes) noexcept { capacity = std::min(limit_, most_growth_ = bytes); }

  [[nodiscard]] map& all() noexcept { return segments_; }
  /// This and the other totals leave out `host_bytes`.
  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }
  [[nodiscard]] std::size_t host_bytes() const noexcept { return host_bytes_; }
  [[nodiscard]] std::size_t peak_bytes() const noexcept { return peak_bytes_; }
  [[nodiscard]] bool has_transient() const noexcept { return lasting_bytes_ != bytes_ + host_bytes_; }
  [[nodiscard]] std::size_t returning() const noexcept { return returning_.size(); }

  [[nodiscard]] bool has_transit() const noexcept { return transits_begun_ != transits_ended_; }

  /// The calls to the source that have begun, and those that have ended.
  [[nodiscard]] std::uint64_t transits_begun() const noexcept { return transits_begun_; }
  [[nodiscard]] std::uint64_t transits_ended() const noexcept { return transits_ended_; }
  [[nodiscard]] std::size_t transit_bytes() const noexcept { return transit_bytes_; }
  [[nodiscard]] std::size_t shared_bytes() const noexcept { return shared_ != nullptr ? shared_->load() : 0; }
  /// Every segment that is inserted later gets a higher one.
  [[nodiscard]] std::uint64_t last_id() const noexcept { return last_id_; }
  [[nodiscard]] std::size_t medium_bytes() const noexcept { return medium_bytes_; }

  /// All that counts against the capacity.
  [[nodiscard]] std::size_t counted_bytes() const noexcept {
    return bytes_ + transit_bytes_ + shared_bytes() + charged;
  }
  [[nodiscard]] std::size_t present_capacity() const noexcept {
    return margin_users != 0 ? with_margin(capacity) : capacity;
  }
  [[nodiscard]] std::size_t room() const noexcept {
    return saturating_minus(present_capacity(), counted_bytes());
  }

  /// A page that is partly live cannot be released, nor can memory that has not finished. So a pool can have
  /// this much.
  static std::size_t with_margin(std::size_t limit) noexcept {
    return limit <= largest_request ? limit + std::max(margin_of(limit), zone) : limit;
  }
  [[nodiscard]] std::size_t room_below_threshold() const noexcept {
    return settings_.caching ? saturating_minus(threshold, lasting_bytes_) : 0;
  }
  [[nodiscard]] bool over_threshold() const noexcept { return lasting_bytes_ > threshold; }
  [[nodiscard]] std::size_t bytes_over_threshold() const noexcept {
    return saturating_minus(lasting_bytes_, threshold);
  }

  [[nodiscard]] segment* containing(std::uintptr_t address) noexcept {
    auto found = segments_.upper_bound(address);
    if (found == segments_.begin()) return nullptr;
    --found;
    return address - found->first < found->second.size ? &found->second : nullptr;
  }

  /// It is first told of the present segments. Null is none.
  void set_observer(segment_observer* observer) noexcept {
    observer_ = observer;
    for (const auto& [base, item] : segments_) note_added(item);
  }

  /// For a small segment that was just cut from a run, or is about to dissolve into one.
  void note_purpose(const segment& item, segment_kind from_now_on) noexcept {
    if (observer_ != nullptr && item.kind == segment_kind::small)
      observer_->repurposed(item.span(), from_now_on == segment_kind::small);
  }

  /// A record to fill in, made before the source is asked so that nothing can fail after.
  map::node_type blank() {
    if (spare_count_ == 0) {
      map one;
      return one.extract(one.emplace());
    }
    map::node_type record = std::move(spare_[--spare_count_]);
    record.mapped() = segment{};
    return record;
  }

  segment& insert(map::node_type record) noexcept {
    segment& item = record.mapped();
    item.transient = !item.from_runs() && (item.kind == segment_kind::whole || item.is_mapped_alone() ||
                                           item.size > room_below_threshold());
    if (item.from_runs()) item.one_off = runs_must_shrink;
    put_on_the_books(item);
    peak_bytes_ = std::max(peak_bytes_, bytes_);
    if (!item.transient) lasting_bytes_ += item.size;
    return insert_part(std::move(record));
  }

  // For a run that was cut from another, and one that was joined to another. The totals stay the same.
  segment& insert_part(map::node_type record) noexcept {
    record.key() = record.mapped().base;
    record.mapped().id = ++last_id_;
    return segments_.insert(std::move(record))->second;
  }
  void erase_part(const segment& joined) noexcept { recycle(extract(segments_, joined)); }

  /// Hides a segment before the source is given it, since the source can hand its address to another thread
  /// at once.
  void begin_return(segment& item) noexcept {
    CUPOOL_ASSERT(item.export_count == 0);
    take_off_the_books(item);
    begin_transit(item.counted_bytes());
    source_calls += item.origin == segment_origin::source || item.allocation.size != 0 ? 1 : 0;
    returning_.insert(extract(segments_, item));
  }

  /// Destroys the record.
  void end_return(segment& item) noexcept { recycle(recall(item)); }

  /// Ends a return, and gives the record. A run that was hidden while its pages moved is then inserted again.
  map::node_type recall(segment& item) noexcept {
    end_transit(item.counted_bytes());
    return extract(returning_, item);
  }

  /// For a segment that the source has refused.
  void cancel_return(segment& item) noexcept {
    put_on_the_books(item);
    segments_.insert(recall(item));
  }

  /// The lowest `bytes` of a segment's host memory have become device memory.
  void note_move_to_device(segment& item, std::size_t bytes) noexcept {
    item.host_bytes -= bytes;
    peak_bytes_ = std::max(peak_bytes_, bytes_ += bytes);
    count_on_host(-static_cast<std::ptrdiff_t>(bytes));
  }

  /// After a trim, the source no longer has the memory of the old peak.
  void reset_peak() noexcept { peak_bytes_ = bytes_; }

  /// If the segment has a live block, this also needs the lock of its heap.
  void make_transient(segment& item) noexcept {
    if (!item.transient) lasting_bytes_ -= item.size;
    item.transient = true;
  }

  void validate() const {
    std::size_t bytes = 0, on_host = 0, lasting = 0;
    for (const auto& [base, item] : segments_) {
      require_rule(base == item.base && item.owner != nullptr,
                   "a segment is filed under its address, and has a heap");
      require_rule(item.transient || item.kind != segment_kind::whole,
                   "an uncached block's segment is transient");
      bytes += item.counted_bytes();
      on_host += item.host_bytes;
      lasting += item.transient ? 0 : item.size;
    }
    require_rule(bytes == bytes_ && on_host == host_bytes_ && lasting == lasting_bytes_,
                 "the store's totals are the sums of its segments");
    require_rule(bytes_ + transit_bytes_ <= with_margin(highest_limit_), "the segments fit the capacity");
  }

 private:
  void note_added(const segment& item) noexcept {
    const bool is_small = item.kind == segment_kind::small ||
                          (item.kind == segment_kind::whole && item.size <= largest_small_block);
    if (observer_ != nullptr) observer_->added(item.span(), is_small);
  }

  void count_on_host(std::ptrdiff_t change) noexcept {
    host_bytes_ += static_cast<std::size_t>(change);
    if (observer_ != nullptr && change != 0) observer_->count_off_device(change);
  }

  void put_on_the_books(const segment& item) noexcept {
    bytes_ += item.counted_bytes();
    count_on_host(static_cast<std::ptrdiff_t>(item.host_bytes));
    medium_bytes_ += item.kind == segment_kind::medium ? item.size : 0;
    note_added(item);
  }

  void take_off_the_books(segment& item) noexcept {
    make_transient(item);
    bytes_ -= item.counted_bytes();
    medium_bytes_ -= item.kind == segment_kind::medium ? item.size : 0;
    if (observer_ != nullptr) observer_->removed(item.span());
    count_on_host(-static_cast<std::ptrdiff_t>(item.host_bytes));
  }

  void begin_transit(std::size_t size) noexcept {
    CUPOOL_ASSERT(size <= with_margin(highest_limit_) - bytes_ - transit_bytes_);
    transit_bytes_ += size;
    ++transits_begun_;
  }

  void end_transit(std::size_t size) noexcept {
    CUPOOL_ASSERT(size <= transit_bytes_);
    transit_bytes_ -= size;
    ++transits_ended_;
  }

  void recycle(map::node_type record) noexcept {
    if (spare_count_ < spare_.size()) spare_[spare_count_++] = std::move(record);
  }

  static map::node_type extract(map& from, const segment& item) noexcept {
    auto entry = from.lower_bound(item.base);
    while (&entry->second != &item) ++entry;
    return from.extract(entry);
  }

  const cache_settings& settings_;
  const std::atomic<std::size_t>* const shared_;
  std::size_t limit_ = settings_.limit, highest_limit_ = limit_, most_growth_ = SIZE_MAX;
  bool guards_limit_alone_ = limit_ != SIZE_MAX && !settings_.source_has_limit;
  segment_observer* observer_ = nullptr;
  map segments_;
  map returning_;

  /// Records are aligned, which makes them slow to allocate.
  std::array<map::node_type, 256> spare_;
  std::size_t spare_count_ = 0;
  std::size_t bytes_ = 0;
  std::size_t host_bytes_ = 0;
  std::size_t peak_bytes_ = 0;
  std::size_t lasting_bytes_ = 0;
  std::size_t transit_bytes_ = 0;

  std::size_t medium_bytes_ = 0;
  std::uint64_t transits_begun_ = 0, transits_ended_ = 0;
  std::uint64_t last_id_ = 0;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
