// One physical allocation.
#pragma once

#include <atomic>
#include <memory>

#include "../base/mutex.hpp"
#include "../driver/virtual_memory.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Counts in `total` for as long as it lives.
class page {
 public:
  const std::size_t size;
  const page_handle handle;

  page(const CUmemAllocationProp& wanted, std::size_t bytes, std::atomic<std::size_t>& total) CUPOOL_UNLOCKED
      : size{bytes},
        handle{create_page(wanted, bytes)},
        total_{total} {
    total_ += size;
  }
  page(const page&) = delete;
  page& operator=(const page&) = delete;

  /// If it is still mapped, the driver keeps its memory.
  ~page() {
    const relaxed_capture relaxed;
    release_page(handle);
    total_ -= size;
  }

  /// Something of its exporter's, which ends with it.
  [[nodiscard]] std::shared_ptr<void> note() const noexcept {
    const mutex_lock lock{mutex_};
    return note_;
  }
  void set_note(std::shared_ptr<void> kept) noexcept {
    const mutex_lock lock{mutex_};
    note_.swap(kept);
  }

 private:
  std::atomic<std::size_t>& total_;
  mutable mutex mutex_;
  std::shared_ptr<void> note_ CUPOOL_GUARDED_BY(mutex_);
};

using shared_page = std::shared_ptr<page>;

/// Where a page was seen mapped. It does not keep the page.
struct placed_page {
  extent span;
  std::weak_ptr<page> memory;

  friend bool operator==(const placed_page& a, const placed_page& b) noexcept {
    return a.span.base == b.span.base && !a.memory.owner_before(b.memory) && !b.memory.owner_before(a.memory);
  }
};

}  // namespace detail
CUPOOL_END_NAMESPACE
