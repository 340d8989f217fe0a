// One physical allocation.
#pragma once

#include <atomic>
#include <memory>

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

 private:
  std::atomic<std::size_t>& total_;
};

using shared_page = std::shared_ptr<page>;

}  // namespace detail
CUPOOL_END_NAMESPACE
