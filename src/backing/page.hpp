// One physical allocation.
#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "../base/mutex.hpp"
#include "../driver/virtual_memory.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Counts in `total` for as long as it lives.
class page {
  const std::shared_ptr<const void> loans_ = std::make_shared<char>();  // Comes first, since it can fail.

 public:
  const std::size_t size;
  const page_handle handle;
  const bool is_on_host;
  std::atomic<std::size_t>& total;

  page(const CUmemAllocationProp& wanted, std::size_t bytes,
       std::atomic<std::size_t>& counter) CUPOOL_UNLOCKED
      : size{bytes},
        handle{create_page(wanted, bytes)},
        is_on_host{wanted.location.type != CU_MEM_LOCATION_TYPE_DEVICE},
        total{counter} {
    total += size;
  }
  page(const page&) = delete;
  page& operator=(const page&) = delete;

  /// If it is still mapped, the driver keeps its memory.
  ~page() {
    const relaxed_capture relaxed;
    release_page(handle);
    total -= size;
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

  /// While a copy of this lives, another process may use the page. It does not keep the page. Null if it is
  /// sealed.
  [[nodiscard]] std::shared_ptr<const void> lend() const noexcept {
    const mutex_lock lock{mutex_};
    return is_sealed_ ? nullptr : loans_;
  }

  /// Keeps it from being lent, while its contents move elsewhere. False if it is lent now.
  [[nodiscard]] bool try_seal() noexcept {
    const mutex_lock lock{mutex_};
    return is_sealed_ = loans_.use_count() == 1;
  }
  void unseal() noexcept {
    const mutex_lock lock{mutex_};
    is_sealed_ = false;
  }

 private:
  mutable mutex mutex_;
  std::shared_ptr<void> note_ CUPOOL_GUARDED_BY(mutex_);
  bool is_sealed_ CUPOOL_GUARDED_BY(mutex_) = false;
};

using shared_page = std::shared_ptr<page>;

/// What stays of a page while it sleeps. The table and the graph groups know a page by this.
struct page_slot {
  explicit page_slot(shared_page first) noexcept
      : size{first->size}, total{first->total}, memory{std::move(first)} {}

  const std::size_t size;
  std::atomic<std::size_t>& total;  ///< That its memory counts in.
  // Only a `page_exchange` changes these.
  shared_page memory;                 ///< It can be null during a sleep.
  bool is_asleep = false;             ///< Its memory, if it has any, does not have its contents.
  std::optional<std::size_t> backup;  ///< Where those are, unless they were discarded.
};

using shared_slot = std::shared_ptr<page_slot>;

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
