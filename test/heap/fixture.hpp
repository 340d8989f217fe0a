// Heaps over addresses that no memory stands behind.
#pragma once

#include <catch2/catch_test_macros.hpp>
#include <cupool/detail/heap/heap.hpp>
#include <list>
#include <src/heap/record_depot.hpp>

namespace cupool::test {

using namespace cupool::detail;

inline constexpr std::size_t KiB = 1024;

class heaps {
 public:
  explicit heaps(std::uint64_t first_stamp = 1) : first{depot_, first_stamp}, second{depot_, first_stamp} {}

  /// Adds a segment with stamp zero, and gives its first block.
  block& grow(heap& to, std::size_t segment_size, std::size_t size, segment_kind kind = segment_kind::small,
              std::size_t alignment = granule) {
    segment& fresh = segments_.emplace_back();
    fresh.base = std::exchange(next_base_, next_base_ + segment_size);  // It touches the one before.
    fresh.size = segment_size;
    fresh.kind = kind;
    to.settle();
    to.prepare_to_add();
    return to.add(fresh, 0, size, alignment);
  }

 private:
  record_depot depot_;
  std::list<segment> segments_;
  std::uintptr_t next_base_ = 1024 * mebibyte + block_spacing;

 public:
  heap first, second;
};

/// Frees a block and merges it at once, leaving its stamp as it is.
inline void free_now(block& item) {
  heap& owner = *item.parent->owner;
  owner.settle();
  owner.stash(item);
  owner.settle();
}

}  // namespace cupool::test
