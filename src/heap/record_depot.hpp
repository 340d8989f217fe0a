// The host memory behind a pool's block records. Records follow their segments from heap to heap, so no heap
// owns them.
#pragma once

#include <algorithm>
#include <cupool/detail/heap/huge_pages.hpp>
#include <vector>

#include "../base/mutex.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Thread-safe.
class record_depot {
 public:
  void take(record_stack& to, std::size_t count) {
    const mutex_lock lock{mutex_};
    while (spare_.size() < count) {
      const std::size_t size = first_chunk << std::min(chunks_.size(), doublings);
      for (block& record : chunks_.emplace_back(size)) spare_.push(record);
    }
    while (count-- > 0) to.push(spare_.pop());
  }

  void give(record_stack& from, std::size_t count) noexcept {
    const mutex_lock lock{mutex_};
    CUPOOL_ASSERT(count <= from.size());
    while (count-- > 0) spare_.push(from.pop());
  }

  [[nodiscard]] std::size_t size() {
    const mutex_lock lock{mutex_};
    std::size_t records = 0;
    for (const auto& chunk : chunks_) records += chunk.size();
    return records;
  }

 private:
  /// Chunks grow from one page to one huge page.
  static constexpr std::size_t first_chunk = 64, doublings = 9;

  mutex mutex_;
  record_stack spare_ CUPOOL_GUARDED_BY(mutex_);
  std::vector<std::vector<block, huge_page_allocator<block>>> chunks_ CUPOOL_GUARDED_BY(mutex_);
};

}  // namespace detail
CUPOOL_END_NAMESPACE
