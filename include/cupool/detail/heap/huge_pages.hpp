// Host memory for the heap's large arrays.
#pragma once

#include <sys/mman.h>

#include <cupool/detail/heap/block.hpp>
#include <new>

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

}  // namespace detail
CUPOOL_END_NAMESPACE
