// One page of another process, and the *windows* in which it is mapped. A window stands for a stretch of the
// sender's addresses, so pages that are side by side there are so here.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <set>

#include "../driver/page_sharing.hpp"
#include "socket.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace ipc::detail {

// All here needs a context, also at its end.

class page_window {
 public:
  /// Has room for at least `theirs`.
  explicit page_window(extent theirs) : theirs_{theirs.base / step * step, 0} {
    theirs_.size = round_up(theirs.end(), step) - theirs_.base;
    base_ = try_reserve_addresses(theirs_.size);
    if (base_ == 0) base_ = try_reserve_addresses((theirs_ = theirs).size);
    if (base_ == 0) throw error{errc::system, "cannot map a buffer: this process has no address space left"};
  }
  page_window(const page_window&) = delete;
  page_window& operator=(const page_window&) = delete;
  ~page_window() {
    if (mapped_.empty() && driver_usable()) free_addresses({base_, theirs_.size});
  }

  [[nodiscard]] extent ours(extent theirs) const noexcept {
    return {base_ + (theirs.base - theirs_.base), theirs.size};
  }

  [[nodiscard]] bool has_room_for(extent theirs) const noexcept {
    const auto above = mapped_.lower_bound(theirs.end());
    return theirs.base >= theirs_.base && theirs.end() <= theirs_.end() &&
           (above == mapped_.begin() || std::prev(above)->second <= theirs.base);
  }

  void map(extent theirs, page_handle page) {
    std::map<std::uintptr_t, std::uintptr_t> entry{{theirs.base, theirs.end()}};
    map_page(ours(theirs), page);
    mapped_.merge(entry);
  }

  /// If the driver refuses, the addresses stay taken.
  void unmap(extent theirs) noexcept {
    if (try_unmap_page(ours(theirs))) mapped_.erase(theirs.base);
  }

 private:
  /// Only the pages of a buffer that crosses a multiple of this are mapped twice.
  static constexpr std::size_t step = std::size_t{4} << 30;

  extent theirs_;
  std::uintptr_t base_ = 0;
  std::map<std::uintptr_t, std::uintptr_t> mapped_;  ///< From their start to their end.
};

/// No work may still use it at its end.
class imported_page {
 public:
  const page_record record;

  imported_page(const page_record& described, unique_fd descriptor) noexcept
      : record{described}, descriptor_{std::move(descriptor)} {}
  imported_page(const imported_page&) = delete;
  imported_page& operator=(const imported_page&) = delete;
  ~imported_page() {
    if (!driver_usable()) return;
    for (const auto& [window, readers] : mappings_) window->unmap(record.span());
    if (handle_) release_page(*handle_);
  }

  /// Trades its descriptor for a handle. A failure can be tried again.
  void import() {
    if (!handle_) handle_ = import_page(descriptor_.get());
    descriptor_.reset();
  }

  [[nodiscard]] bool fits(const std::shared_ptr<page_window>& window) const noexcept {
    return mappings_.count(window) != 0 || window->has_room_for(record.span());
  }

  /// It fits there.
  void map_in(const std::shared_ptr<page_window>& window) {
    if (mappings_.count(window) != 0) return;
    import();
    decltype(mappings_) entry{{window, {}}};
    window->map(record.span(), *handle_);
    mappings_.merge(entry);
  }

  /// The devices that reach it in a window that has it.
  std::set<int>& readers_in(const std::shared_ptr<page_window>& window) { return mappings_.at(window); }

 private:
  unique_fd descriptor_;
  std::optional<page_handle> handle_;
  std::map<std::shared_ptr<page_window>, std::set<int>> mappings_;
};

}  // namespace ipc::detail
CUPOOL_END_NAMESPACE
