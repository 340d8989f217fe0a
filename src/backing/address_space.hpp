// The address ranges that a pool has reserved for its pages, and the holes in them where none is mapped.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "../driver/virtual_memory.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Thread-safe. Sizes are multiples of `zone`.
class address_space {
 public:
  /// `range_size` is what it reserves at a time, if the driver allows that much.
  explicit address_space(std::size_t range_size) noexcept : range_size_{range_size} {}
  address_space(const address_space&) = delete;
  address_space& operator=(const address_space&) = delete;

  /// A range that still has a mapping stays, as the blocks in it do.
  ~address_space() {
    const relaxed_capture relaxed;
    for (const auto& [range, lost_bytes] : ranges_) {
      std::size_t unused = lost_bytes;
      for (auto hole = holes_.lower_bound(range.base); hole != holes_.lower_bound(range.end()); ++hole)
        unused += hole->second;
      if (unused == range.size - zone) free_addresses(range);
    }
  }

  /// Adds a hole of at least `bytes`. False if the driver has none.
  bool widen(std::size_t bytes) CUPOOL_UNLOCKED {
    for (std::size_t size = std::max(range_size_, 2 * bytes);;
         size = std::max(bytes, size / 2 / zone * zone)) {
      // The last zone is never used, so that no block spans two ranges.
      if (const std::uintptr_t base = try_reserve_addresses(size + zone))
        return add({base, size + zone}), true;
      if (size == bytes) return false;
    }
  }

  /// By address. Never blocks.
  [[nodiscard]] std::vector<extent> holes() const {
    const mutex_lock lock{mutex_};
    std::vector<extent> all;
    all.reserve(holes_.size());
    for (const auto& [base, size] : holes_) all.push_back({base, size});
    return all;
  }

  /// Takes the start of a hole, if that is still there.
  bool claim(extent wanted) noexcept {
    const mutex_lock lock{mutex_};
    const auto found = holes_.find(wanted.base);
    if (found == holes_.end() || found->second < wanted.size) return false;
    auto rest = holes_.extract(found);
    rest.key() += wanted.size;
    rest.mapped() -= wanted.size;
    if (rest.mapped() != 0) holes_.insert(std::move(rest));
    return true;
  }

  /// Takes the start of the lowest hole that fits, and widens the space if it must. Zero if it cannot.
  std::uintptr_t claim_lowest(std::size_t bytes) CUPOOL_UNLOCKED {
    do {
      for (const extent hole : holes()) {
        if (claim({hole.base, bytes})) return hole.base;
      }
    } while (widen(bytes));
    return 0;
  }

  /// Takes the middle of the largest hole, so that both this and what lies below can grow. Zero if none fits.
  std::uintptr_t claim_anywhere(std::size_t bytes) {
    const mutex_lock lock{mutex_};
    const auto largest = std::max_element(holes_.begin(), holes_.end(),
                                          [](const auto& a, const auto& b) { return a.second < b.second; });
    if (largest == holes_.end() || largest->second < bytes) return 0;
    const extent hole{largest->first, largest->second};
    const bool has_nothing_below = std::any_of(
        ranges_.begin(), ranges_.end(), [&](const reservation& one) { return one.range.base == hole.base; });
    const std::size_t below = has_nothing_below ? 0 : (hole.size - bytes) / 2 / zone * zone;
    if (below + bytes != hole.size) holes_.emplace(hole.base + below + bytes, hole.size - below - bytes);
    largest->second = below;
    if (below == 0) holes_.erase(largest);
    return hole.base + below;
  }

  /// Takes `wanted` if that has a base and is free, or else as much anywhere, and widens the space if it
  /// must. Zero if it cannot.
  std::uintptr_t claim_there_or_anywhere(extent wanted) CUPOOL_UNLOCKED {
    if (wanted.base != 0 && claim(wanted)) return wanted.base;
    const std::uintptr_t base = claim_anywhere(wanted.size);
    return base == 0 && widen(wanted.size) ? claim_anywhere(wanted.size) : base;
  }

  void give_back(extent unmapped) noexcept {
    const mutex_lock lock{mutex_};
    if (auto above = holes_.extract(unmapped.end())) unmapped.size += above.mapped();
    const auto next = holes_.lower_bound(unmapped.base);
    if (next != holes_.begin() && std::prev(next)->first + std::prev(next)->second == unmapped.base) {
      std::prev(next)->second += unmapped.size;
      return;
    }
    try {
      holes_.emplace(unmapped.base, unmapped.size);
    } catch (const std::bad_alloc&) {
      for (auto& [range, lost_bytes] : ranges_)
        lost_bytes += unmapped.base - range.base < range.size ? unmapped.size : 0;
    }
  }

 private:
  struct reservation {
    extent range;
    std::size_t lost_bytes = 0;  ///< Unmapped, but in no hole, since the host had no memory for one.
  };

  void add(extent range) try {
    const mutex_lock lock{mutex_};
    ranges_.reserve(ranges_.size() + 1);
    holes_.emplace(range.base, range.size - zone);
    ranges_.push_back({range});
  } catch (const std::bad_alloc&) {
    free_addresses(range);
    throw;
  }

  const std::size_t range_size_;
  mutable mutex mutex_;
  std::vector<reservation> ranges_ CUPOOL_GUARDED_BY(mutex_);
  std::map<std::uintptr_t, std::size_t> holes_ CUPOOL_GUARDED_BY(mutex_);
};

}  // namespace detail
CUPOOL_END_NAMESPACE
