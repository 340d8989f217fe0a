// Resizing a table of blocks.

#include <algorithm>
#include <cupool/detail/heap/block_table.hpp>

#include "record_depot.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

void block_table::expect(std::size_t records) {
  if ((records_ + records) * buckets_per_record > buckets_.size()) rehash(records_ + records);
  records_ += records;
}

void block_table::forget(std::size_t records) noexcept {
  constexpr std::size_t hysteresis = 8;  // So that a segment that comes and goes causes no rehash.
  CUPOOL_ASSERT(records <= records_in_use());
  records_ -= records;
  const std::size_t surplus = spare_.size() - std::min(spare_.size(), records_in_use() + smallest_step);
  depot_.give(spare_, surplus);
  records_ -= surplus;
  try {
    if (records_ * buckets_per_record * hysteresis < buckets_.size()) rehash(records_);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the larger array still works.
  }
}

std::size_t block_table::count_live() const noexcept {
  std::size_t count = 0;
  for (const block* item : buckets_) {
    for (; item != nullptr; item = item->next) ++count;
  }
  return count;
}

void block_table::grow() {
  const std::size_t more = std::max(records_ / 8, smallest_step);
  if ((records_ + more) * buckets_per_record > buckets_.size()) rehash(records_ + more);
  depot_.take(spare_, more);
  records_ += more;
}

void block_table::rehash(std::size_t records) {
  unsigned bits = 0;
  while (std::size_t{1} << bits < std::max(records, smallest_step) * buckets_per_record) ++bits;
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

}  // namespace detail
CUPOOL_END_NAMESPACE
