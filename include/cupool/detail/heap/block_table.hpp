// A heap's block records: the spare ones, and the live ones by address.
#pragma once

#include <cupool/detail/base/compiler.hpp>
#include <cupool/detail/heap/huge_pages.hpp>
#include <vector>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class record_depot;

/// The buckets grow with the number of records, spare or not, so that `insert` never has to allocate.
class block_table {
 public:
  explicit block_table(record_depot& depot) : depot_{depot} { rehash(0); }

  CUPOOL_INLINE void reserve(std::size_t records) {
    if (CUPOOL_UNLIKELY(spare_.size() < records)) grow();
  }

  CUPOOL_INLINE block& new_record() noexcept { return spare_.pop(); }
  CUPOOL_INLINE void recycle(block& record) noexcept { spare_.push(record); }

  [[nodiscard]] CUPOOL_INLINE block* find(std::uintptr_t address) const noexcept {
    block* item = buckets_[bucket(address)];
    while (item != nullptr && item->address != address) item = item->next;
    return item;
  }

  CUPOOL_INLINE void insert(block& item) noexcept {
    block*& first = buckets_[bucket(item.address)];
    item.next = first;
    first = &item;
  }

  CUPOOL_INLINE void remove(block& item) noexcept {
    block** link = &buckets_[bucket(item.address)];
    while (*link != &item) {
      CUPOOL_ASSERT(*link != nullptr);
      link = &(*link)->next;
    }
    *link = item.next;
  }

  /// Makes room for records that are about to move here from another table.
  void expect(std::size_t records);

  /// Accounts for records that have moved to another table, and sheds what that leaves unneeded.
  void forget(std::size_t records) noexcept;

  [[nodiscard]] std::size_t records_in_use() const noexcept { return records_ - spare_.size(); }
  /// Walks the whole table.
  [[nodiscard]] std::size_t count_live() const noexcept;

 private:
  /// Keeps most chains to one block, since each further one is a cache miss.
  static constexpr std::size_t buckets_per_record = 4;
  /// In records. The depot's mutex is shared by all heaps, so they do not come one at a time.
  static constexpr std::size_t smallest_step = 16;

  [[nodiscard]] CUPOOL_INLINE std::size_t bucket(std::uintptr_t address) const noexcept {
    return address / granule * fibonacci_hash >> shift_;
  }

  CUPOOL_SLOW_PATH void grow();
  void rehash(std::size_t records);

  unsigned shift_ = 0;
  std::vector<block*, huge_page_allocator<block*>> buckets_;
  record_stack spare_;
  std::size_t records_ = 0;
  record_depot& depot_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
