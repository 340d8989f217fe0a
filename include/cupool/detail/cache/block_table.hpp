// A heap's block records: the spare ones, and the live ones by address.
#pragma once

#include <algorithm>
#include <cupool/detail/cache/block.hpp>
#include <cupool/detail/compiler.hpp>
#include <vector>

namespace cupool::detail {

/// Records move between the tables of one pool, so those tables must all be destroyed together.
class block_table {
 public:
  block_table() : buckets_(std::size_t{1} << (64 - shift_)) {}

  /// The only operation that allocates. Buckets grow with the records, so `insert` never has to.
  CUPOOL_INLINE void reserve(std::size_t records) {
    while (CUPOOL_UNLIKELY(spare_count_ < records)) grow();
  }

  CUPOOL_INLINE block& new_record() noexcept {
    block& record = *spare_;
    spare_ = record.next;
    --spare_count_;
    return record;
  }

  CUPOOL_INLINE void recycle(block& record) noexcept {
    record.next = spare_;
    spare_ = &record;
    ++spare_count_;
  }

  [[nodiscard]] CUPOOL_INLINE block* find(std::uintptr_t address) noexcept { return *link_to(address); }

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

 private:
  static constexpr std::size_t buckets_per_record = 4;

  CUPOOL_INLINE block*& bucket(std::uintptr_t address) noexcept {
    return buckets_[address / granule * 0x9e3779b97f4a7c15 >> shift_];
  }

  CUPOOL_INLINE block** link_to(std::uintptr_t address) noexcept {
    block** link = &bucket(address);
    while (*link != nullptr && (*link)->address != address) link = &(*link)->next;
    return link;
  }

  CUPOOL_NOINLINE void grow() {
    const std::size_t more = std::clamp<std::size_t>(records_, 16, 4096);
    if ((records_ + more) * buckets_per_record > buckets_.size()) rehash();
    std::vector<block>& chunk = chunks_.emplace_back(more);
    std::for_each(chunk.rbegin(), chunk.rend(), [this](block& record) { recycle(record); });
    records_ += more;
  }

  void rehash() {
    std::vector<block*> old(buckets_.size() * 2);
    old.swap(buckets_);
    --shift_;
    for (block* item : old) {
      while (item != nullptr) {
        block* const next = item->next;
        insert(*item);
        item = next;
      }
    }
  }

  unsigned shift_ = 58;
  std::vector<block*> buckets_;
  block* spare_ = nullptr;
  std::size_t spare_count_ = 0;
  std::size_t records_ = 0;
  std::vector<std::vector<block>> chunks_;
};

}  // namespace cupool::detail
