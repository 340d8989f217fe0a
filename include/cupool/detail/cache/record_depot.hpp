// The host memory behind a pool's block records. Records follow their segments from heap to heap, so no heap
// owns them.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cupool/detail/cache/block.hpp>
#include <mutex>
#include <new>
#include <vector>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Asks for huge pages for large arrays. These are read at random, and would otherwise miss the TLB every
/// time.
template <class T>
struct huge_page_allocator {
  using value_type = T;
  static constexpr std::size_t huge_page = 2 * mebibyte;

  huge_page_allocator() = default;
  template <class U>
  huge_page_allocator(const huge_page_allocator<U>& /*other*/) noexcept {}

  T* allocate(std::size_t count) {
    void* const memory = ::operator new(bytes(count), alignment(count));
    if (bytes(count) >= huge_page) madvise(memory, bytes(count), MADV_HUGEPAGE);
    return static_cast<T*>(memory);
  }
  void deallocate(T* memory, std::size_t count) noexcept { ::operator delete(memory, alignment(count)); }

  friend bool operator==(huge_page_allocator, huge_page_allocator) noexcept { return true; }
  friend bool operator!=(huge_page_allocator, huge_page_allocator) noexcept { return false; }

 private:
  static std::size_t bytes(std::size_t count) noexcept { return count * sizeof(T); }
  static std::align_val_t alignment(std::size_t count) noexcept {
    return std::align_val_t{bytes(count) >= huge_page ? huge_page : alignof(block)};
  }
};

/// Records that are not in use, linked by `next`.
class record_stack {
 public:
  [[nodiscard]] std::size_t size() const noexcept { return size_; }

  void push(block& record) noexcept {
    record.next = top_;
    top_ = &record;
    ++size_;
  }

  block& pop() noexcept {
    block& record = *top_;
    top_ = record.next;
    --size_;
    return record;
  }

 private:
  block* top_ = nullptr;
  std::size_t size_ = 0;
};

/// Thread-safe.
class record_depot {
 public:
  void take(record_stack& to, std::size_t count) {
    const std::lock_guard lock{mutex_};
    while (spare_.size() < count) {
      const std::size_t size = std::size_t{64} << std::min<std::size_t>(chunks_.size(), 9);
      for (block& record : chunks_.emplace_back(size)) spare_.push(record);
    }
    while (count-- > 0) to.push(spare_.pop());
  }

  void give(record_stack& from, std::size_t count) noexcept {
    const std::lock_guard lock{mutex_};
    while (count-- > 0) spare_.push(from.pop());
  }

  [[nodiscard]] std::size_t size() {
    const std::lock_guard lock{mutex_};
    std::size_t records = 0;
    for (const auto& chunk : chunks_) records += chunk.size();
    return records;
  }

 private:
  std::mutex mutex_;
  record_stack spare_;
  std::vector<std::vector<block, huge_page_allocator<block>>> chunks_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
