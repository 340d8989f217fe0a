// The segments that a pool has from its source: their records, their totals and the limits on them.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cupool/detail/heap/block.hpp>
#include <map>

#include "../base/require.hpp"
#include "terms.hpp"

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
      : threshold{settings.threshold}, capacity{settings.capacity}, settings_{settings}, shared_{shared} {}

  /// The limit on the segments that are not transient.
  std::size_t threshold;
  /// The limit on growth. It is never above that of the settings, but can be below what the pool has.
  std::size_t capacity;
  /// Memory that is not the cache's, but counts against its capacity.
  std::size_t charged = 0;
  std::uint64_t source_calls = 0;

  [[nodiscard]] map& all() noexcept { return segments_; }
  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }
  [[nodiscard]] std::size_t peak_bytes() const noexcept { return peak_bytes_; }
  [[nodiscard]] bool has_transient() const noexcept { return lasting_bytes_ != bytes_; }
  [[nodiscard]] std::size_t returning() const noexcept { return returning_.size(); }
  [[nodiscard]] std::size_t hidden() const noexcept { return returning_.size() + aside_.size(); }
  [[nodiscard]] std::size_t aside_bytes() const noexcept { return aside_bytes_; }
  /// Whether a segment is on its way from the source, or back to it.
  [[nodiscard]] bool has_transit() const noexcept { return transit_bytes_ != 0; }
  [[nodiscard]] std::size_t transit_bytes() const noexcept { return transit_bytes_; }
  [[nodiscard]] std::size_t shared_bytes() const noexcept { return shared_ != nullptr ? shared_->load() : 0; }
  /// Every segment that is inserted later gets a higher one.
  [[nodiscard]] std::uint64_t last_id() const noexcept { return last_id_; }
  [[nodiscard]] std::size_t room() const noexcept {
    return saturating_minus(capacity, bytes_ + transit_bytes_ + shared_bytes() + charged);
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
    item.transient = !item.from_runs() && (item.kind == segment_kind::whole || item.for_group ||
                                           item.size > room_below_threshold());
    bytes_ += item.size;
    peak_bytes_ = std::max(peak_bytes_, bytes_);
    if (!item.transient) lasting_bytes_ += item.size;
    note_added(item);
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
    begin_transit(item.size);
    source_calls += item.from_runs() || item.for_group ? 0 : 1;
    returning_.insert(extract(segments_, item));
  }

  /// Destroys the record.
  void end_return(segment& item) noexcept { recycle(recall(item)); }

  /// Ends a return, and gives the record. A run that was hidden while its pages moved is then inserted again.
  map::node_type recall(segment& item) noexcept {
    end_transit(item.size);
    return extract(returning_, item);
  }

  /// Hides a withheld run, which then no longer counts against the capacity.
  void set_aside(segment& item) noexcept {
    take_off_the_books(item);
    aside_bytes_ += item.size;
    aside_.insert(extract(segments_, item));
  }

  /// The record of such a run for which there is room again, if any.
  map::node_type take_back() noexcept {
    const auto fits = [&](const auto& entry) { return entry.second.size <= room(); };
    const auto found = std::find_if(aside_.begin(), aside_.end(), fits);
    if (found == aside_.end()) return {};
    aside_bytes_ -= found->second.size;
    return aside_.extract(found);
  }

  /// For a segment that the source has refused.
  void cancel_return(segment& item) noexcept {
    bytes_ += item.size;
    note_added(item);
    segments_.insert(recall(item));
  }

  /// After a trim, the source no longer has the memory of the old peak.
  void reset_peak() noexcept { peak_bytes_ = bytes_; }

  /// If the segment has a live block, this also needs the lock of its heap.
  void make_transient(segment& item) noexcept {
    if (!item.transient) lasting_bytes_ -= item.size;
    item.transient = true;
  }

  void validate() const {
    std::size_t bytes = 0, lasting = 0;
    for (const auto& [base, item] : segments_) {
      require_rule(base == item.base && item.owner != nullptr,
                   "a segment is filed under its address, and has a heap");
      require_rule(item.transient || item.kind != segment_kind::whole,
                   "an uncached block's segment is transient");
      bytes += item.size;
      lasting += item.transient ? 0 : item.size;
    }
    require_rule(bytes == bytes_ && lasting == lasting_bytes_,
                 "the store's totals are the sums of its segments");
    require_rule(bytes_ + transit_bytes_ <= settings_.capacity, "the segments fit the capacity");
  }

 private:
  void note_added(const segment& item) noexcept {
    const segment_kind kind = item.kind == segment_kind::whole ? kind_for(item.size) : item.kind;
    if (observer_ != nullptr) observer_->added(item.span(), kind == segment_kind::small);
  }

  void take_off_the_books(segment& item) noexcept {
    make_transient(item);
    bytes_ -= item.size;
    if (observer_ != nullptr) observer_->removed(item.span());
  }

  void begin_transit(std::size_t size) noexcept {
    CUPOOL_ASSERT(size <= settings_.capacity - bytes_ - transit_bytes_);
    transit_bytes_ += size;
  }

  void end_transit(std::size_t size) noexcept {
    CUPOOL_ASSERT(size <= transit_bytes_);
    transit_bytes_ -= size;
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
  segment_observer* observer_ = nullptr;
  map segments_;
  map returning_;
  map aside_;
  /// Records are aligned, which makes them slow to allocate.
  std::array<map::node_type, 256> spare_;
  std::size_t spare_count_ = 0;
  std::size_t bytes_ = 0;
  std::size_t peak_bytes_ = 0;
  std::size_t lasting_bytes_ = 0;
  std::size_t transit_bytes_ = 0;
  std::size_t aside_bytes_ = 0;
  std::uint64_t last_id_ = 0;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
