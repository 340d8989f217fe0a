// The segments that a pool has from the driver: their records, their totals and the limits on them.
#pragma once

#include <algorithm>
#include <cupool/detail/cache/block.hpp>
#include <map>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// The rules for the size of a new segment.
struct growth_rules {
  /// The limit on all segments together.
  std::size_t capacity = SIZE_MAX;
  /// The limit on segments that stay when they are idle. Zero switches the cache off.
  std::size_t cache_limit = SIZE_MAX;
  /// A larger block gets a segment that is never split, and is not cached.
  std::size_t largest_segment = SIZE_MAX;
  /// For pinned memory, which is scarce and slow to get.
  bool frugal = false;

  /// For a heap that has `owned` bytes in segments of this kind, and no room for `needed`.
  [[nodiscard]] std::size_t segment_size(std::size_t needed, std::size_t owned) const noexcept {
    // Rounding up lets a segment serve again when the next request is a little larger.
    std::size_t size = round_up(std::max(needed, owned / 16), 2 * mebibyte);
    if (frugal && kind_for(needed) == segment_kind::large) size = std::min(size, needed + needed / 10);
    size = std::min({size, largest_segment, capacity / 16, cache_limit / 4});
    return std::max(needed, size / granule * granule);
  }

  /// The most that one heap may keep idle without a fence.
  [[nodiscard]] std::size_t largest_allowance() const noexcept {
    return std::min({160 * mebibyte, capacity / 8, cache_limit / 2});
  }
};

/// Needs the pool's mutex.
class segment_store {
 public:
  /// A multimap, so that the records stay sound if a block of a wrapped pool is freed behind cupool's back.
  using map = std::multimap<std::uintptr_t, segment>;

  growth_rules rules;
  std::uint64_t driver_calls = 0;

  [[nodiscard]] map& all() noexcept { return segments_; }
  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }
  [[nodiscard]] std::size_t peak_bytes() const noexcept { return peak_bytes_; }
  [[nodiscard]] bool has_transient() const noexcept { return lasting_bytes_ != bytes_; }
  [[nodiscard]] bool is_returning() const noexcept { return !returning_.empty(); }
  /// Whether a segment is on its way from the driver, or back to it.
  [[nodiscard]] bool is_changing() const noexcept { return ordered_bytes_ != 0; }
  [[nodiscard]] std::size_t room() const noexcept { return rules.capacity - bytes_ - ordered_bytes_; }

  [[nodiscard]] std::size_t room_in_cache() const noexcept {
    return rules.cache_limit - std::min(rules.cache_limit, lasting_bytes_);
  }

  [[nodiscard]] segment* containing(std::uintptr_t address) noexcept {
    auto found = segments_.upper_bound(address);
    if (found == segments_.begin()) return nullptr;
    --found;
    return address - found->first < found->second.size ? &found->second : nullptr;
  }

  /// A record to fill in, made before the driver is asked so that nothing can fail after.
  static map::node_type blank() {
    map one;
    return one.extract(one.emplace());
  }

  /// Counts `size` against the capacity while the driver is asked for it, with the mutex released.
  void begin_order(std::size_t size) noexcept {
    ordered_bytes_ += size;
    ++driver_calls;
  }
  void end_order(std::size_t size) noexcept { ordered_bytes_ -= size; }

  segment& insert(map::node_type record) noexcept {
    segment& item = record.mapped();
    record.key() = item.base;
    item.id = ++last_id_;
    item.transient = item.kind == segment_kind::dedicated || item.size > room_in_cache();
    bytes_ += item.size;
    peak_bytes_ = std::max(peak_bytes_, bytes_);
    if (!item.transient) lasting_bytes_ += item.size;
    return segments_.insert(std::move(record))->second;
  }

  /// Hides a segment before the driver is given it, since the driver can hand its address to another thread
  /// at once. It counts against the capacity until `end_return`.
  void begin_return(segment& item) noexcept {
    make_transient(item);
    bytes_ -= item.size;
    begin_order(item.size);
    returning_.insert(extract(segments_, item));
  }

  /// Destroys the record.
  void end_return(segment& item) noexcept {
    end_order(item.size);
    extract(returning_, item);
  }

  /// For a segment that the driver has refused.
  void cancel_return(segment& item) noexcept {
    end_order(item.size);
    bytes_ += item.size;
    segments_.insert(extract(returning_, item));
  }

  /// After a trim, the driver no longer has the memory of the old peak.
  void reset_peak() noexcept { peak_bytes_ = bytes_; }

  [[nodiscard]] bool over_cache_limit() const noexcept { return lasting_bytes_ > rules.cache_limit; }

  /// Also needs the lock of the segment's heap, if it has one.
  void make_transient(segment& item) noexcept {
    if (!item.transient) lasting_bytes_ -= item.size;
    item.transient = true;
  }

 private:
  static map::node_type extract(map& from, const segment& item) noexcept {
    auto entry = from.lower_bound(item.base);
    while (&entry->second != &item) ++entry;
    return from.extract(entry);
  }

  map segments_;
  map returning_;
  std::size_t bytes_ = 0;
  std::size_t peak_bytes_ = 0;
  std::size_t lasting_bytes_ = 0;
  std::size_t ordered_bytes_ = 0;
  std::uint64_t last_id_ = 0;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
