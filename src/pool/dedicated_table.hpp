// The records of a pool's dedicated blocks. It makes no driver call, and takes no lock.
#pragma once

#include <algorithm>
#include <cupool/detail/base/extent.hpp>
#include <cupool/properties.hpp>
#include <map>
#include <set>
#include <tuple>

#include "../driver/context.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

struct dedicated_allocation {
  extent span;
  context_ref context;
  std::size_t live_size = 0;  ///< Zero while it is idle.
  std::uint64_t idle_since = 0;
};

class dedicated_table {
 public:
  using map = std::map<std::uintptr_t, dedicated_allocation>;

  [[nodiscard]] const map& all() const noexcept { return all_; }
  [[nodiscard]] const pool_statistics& figures() const noexcept { return figures_; }

  [[nodiscard]] const dedicated_allocation* around(std::uintptr_t address) const noexcept {
    const auto above = all_.upper_bound(address);
    if (above == all_.begin()) return nullptr;
    const dedicated_allocation& below = std::prev(above)->second;
    return address < below.span.end() ? &below : nullptr;
  }

  /// For a live one, where there is none.
  void add(const dedicated_allocation& made) {
    all_.emplace(made.span.base, made);
    ++figures_.driver_calls;
    figures_.reserved_bytes += made.span.size;
    figures_.cached_bytes += made.span.size;
    figures_.peak_reserved_bytes = std::max(figures_.peak_reserved_bytes, figures_.reserved_bytes);
    count_as_live(made.live_size);
  }

  /// Makes the smallest idle one of `context` live that has from `size` to `largest` bytes. Zero if none has.
  std::uintptr_t reuse(context_ref context, std::size_t size, std::size_t largest) noexcept {
    const auto found = by_size_.lower_bound({context.id, size, 0});
    if (found == by_size_.end() || *found > size_key{context.id, largest, UINTPTR_MAX}) return 0;
    dedicated_allocation& item = all_.find(std::get<2>(*found))->second;
    unlist(item);
    count_as_live(item.live_size = size);
    return item.span.base;
  }

  /// A live one becomes idle, but `reuse` does not see it before `offer`.
  void withdraw(std::uintptr_t base) noexcept {
    const std::size_t size = std::exchange(all_.find(base)->second.live_size, 0);
    figures_.live_bytes -= size;
    figures_.cached_bytes += size;
  }

  /// Does nothing if it is gone.
  void offer(std::uintptr_t base) {
    const auto found = all_.find(base);
    if (found == all_.end()) return;
    dedicated_allocation& item = found->second;
    by_age_.emplace(item.idle_since = ++clock_, base);
    idle_bytes_ += item.span.size;
    by_size_.emplace(item.context.id, item.span.size, base);
  }

  /// Forgets one, and gives its record. Empty if it is gone.
  map::node_type remove(std::uintptr_t base) noexcept {
    const auto found = all_.find(base);
    if (found == all_.end()) return {};
    withdraw(base);
    unlist(found->second);
    ++figures_.driver_calls;
    figures_.reserved_bytes -= found->second.span.size;
    figures_.cached_bytes -= found->second.span.size;
    return all_.extract(found);
  }

  /// Removes the one that has been idle for longest, if those on offer have more than `most_bytes`.
  map::node_type remove_beyond(std::size_t most_bytes) noexcept {
    return idle_bytes_ > most_bytes ? remove(by_age_.begin()->second) : map::node_type{};
  }

  void reset_reserved_peak() noexcept { figures_.peak_reserved_bytes = figures_.reserved_bytes; }
  void reset_live_peak() noexcept { figures_.peak_live_bytes = figures_.live_bytes; }

 private:
  using size_key = std::tuple<unsigned long long, std::size_t, std::uintptr_t>;  ///< Context, size and base.

  void count_as_live(std::size_t size) noexcept {
    ++figures_.allocations;
    figures_.live_bytes += size;
    figures_.cached_bytes -= size;
    figures_.peak_live_bytes = std::max(figures_.peak_live_bytes, figures_.live_bytes);
  }

  void unlist(dedicated_allocation& item) noexcept {
    if (by_age_.erase(std::exchange(item.idle_since, 0)) != 0) idle_bytes_ -= item.span.size;
    by_size_.erase({item.context.id, item.span.size, item.span.base});
  }

  map all_;
  std::set<size_key> by_size_;
  std::map<std::uint64_t, std::uintptr_t> by_age_;
  std::size_t idle_bytes_ = 0;
  std::uint64_t clock_ = 0;
  pool_statistics figures_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
