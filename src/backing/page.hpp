// One physical allocation.
#pragma once

#include <sys/resource.h>

#include <atomic>
#include <memory>

#include "../driver/page_sharing.hpp"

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
    take_ready_descriptor();
    release_page(handle);
    total_ -= size;
  }

  /// For another process.
  unique_fd make_descriptor() CUPOOL_UNLOCKED {
    was_exported_ = true;
    unique_fd ready = take_ready_descriptor();
    return ready ? std::move(ready) : export_page(handle);
  }

  /// Does the work of the first `make_descriptor` now, unless the process is short of descriptors.
  void prepare_descriptor() CUPOOL_UNLOCKED try {
    constexpr rlim_t parts_of_limit = 8;
    rlimit open_files{};
    if (was_exported_.exchange(true) || ::getrlimit(RLIMIT_NOFILE, &open_files) != 0 ||
        all_ready >= open_files.rlim_cur / parts_of_limit)
      return;
    ready_ = export_page(handle).release();
    ++all_ready;
  } catch (const cuda_error&) {  // NOLINT(bugprone-empty-catch): `make_descriptor` tries again, and tells.
  }

 private:
  unique_fd take_ready_descriptor() noexcept {
    unique_fd taken{ready_.exchange(-1)};
    if (taken) --all_ready;
    return taken;
  }

  static inline std::atomic<rlim_t> all_ready{0};

  std::atomic<std::size_t>& total_;
  std::atomic<bool> was_exported_{false};
  std::atomic<int> ready_{-1};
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
