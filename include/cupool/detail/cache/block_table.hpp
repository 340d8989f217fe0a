// A heap's block records: the spare ones, and the live ones by address.
#pragma once

#include <algorithm>
#include <cupool/detail/cache/record_depot.hpp>
#include <cupool/detail/compiler.hpp>
#include <vector>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// The buckets grow with the number of records, spare or not, so that `insert` never has to allocate.
class block_table {
 public:
  explicit block_table(record_depot& depot) : depot_{depot} { rehash(0); }

  CUPOOL_INLINE void reserve(std::size_t records) {
    if (CUPOOL_UNLIKELY(spare_.size() < records)) grow();
  }

  CUPOOL_INLINE block& new_record() noexcept { return spare_.pop(); }
  CUPOOL_INLINE void recycle(block& record) noexcept { spare_.push(record); }

  [[nodiscard]] CUPOOL_INLINE block* find(std::uintptr_t address) noexcept {
    block* item = bucket(address);
    while (item != nullptr && item->address != address) item = item->next;
    return item;
  }

  CUPOOL_INLINE void insert(block& item) noexcept {
    block*& first = bucket(item.address);
    item.next = first;
    first = &item;
  }

  CUPOOL_INLINE void remove(block& item) noexcept {
    block** link = &bucket(item.address);
    while (*link != &item) link = &(*link)->next;
    *link = item.next;
  }

  /// Makes room for records that are about to move here from another table.
  void expect(std::size_t records) {
    if ((records_ + records) * buckets_per_record > buckets_.size()) rehash(records_ + records);
    records_ += records;
  }

  /// Accounts for records that have moved to another table, and sheds what that leaves unneeded.
  void forget(std::size_t records) noexcept {
    records_ -= records;
    const std::size_t in_use = records_ - spare_.size();
    const std::size_t surplus = spare_.size() - std::min(spare_.size(), in_use + smallest_step);
    depot_.give(spare_, surplus);
    records_ -= surplus;
    try {
      if (records_ * buckets_per_record * 8 < buckets_.size()) rehash(records_);
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the larger array still works.
    }
  }

 private:
  static constexpr std::size_t buckets_per_record = 4;
  static constexpr std::size_t smallest_step = 16;

  CUPOOL_INLINE block*& bucket(std::uintptr_t address) noexcept {
    return buckets_[address / granule * 0x9e3779b97f4a7c15 >> shift_];
  }

  CUPOOL_NOINLINE void grow() {
    const std::size_t more = std::max(records_ / 8, smallest_step);
    if ((records_ + more) * buckets_per_record > buckets_.size()) rehash(records_ + more);
    depot_.take(spare_, more);
    records_ += more;
  }

  void rehash(std::size_t records) {
    unsigned bits = 6;
    while (std::size_t{1} << bits < records * buckets_per_record) ++bits;
    decltype(buckets_) old(std::size_t{1} << bits);
    old.swap(buckets_);
    shift_ = 64 - bits;
    for (block* item : old) {
      while (item != nullptr) {
        block* const next = item->next;
        insert(*item);
        item = next;
      }
    }
  }

  unsigned shift_ = 0;
  std::vector<block*, huge_page_allocator<block*>> buckets_;
  record_stack spare_;
  std::size_t records_ = 0;
  record_depot& depot_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
