// The standing offers of questions.hpp. Each is for whole pages, and lasts as long as they do.
#pragma once

#include <map>
#include <mutex>
#include <src/ipc/exports.hpp>

#include "local_sockets.hpp"

namespace cupool::python {

/// Thread-safe.
class standing_offers {
 public:
  /// The same pages get the same number. It is random, so only those who are told it can claim them.
  std::uint64_t add(const detail::pool_access& pool, std::vector<detail::placed_page> pages) {
    const detail::extent span{pages.front().span.base, pages.back().span.end() - pages.front().span.base};
    const std::lock_guard lock{mutex_};
    forget_released();
    std::uint64_t& number = numbers_[{span.base, span.size}];
    if (const auto known = open_.find(number); known != open_.end()) {
      if (known->second.pages() == pages) return number;
      open_.erase(known);
    }
    number = drawn_at_random<std::uint64_t>();
    open_.try_emplace(number, pool, span, std::move(pages));
    return number;
  }

  /// Throws if there is none.
  sockets::lent_block find(std::uint64_t number) {
    const std::lock_guard lock{mutex_};
    const auto found = open_.find(number);
    if (found == open_.end() || is_released(found->second))
      throw std::runtime_error{"its sender has freed it, or put it to sleep"};
    return found->second.again();
  }

 private:
  static bool is_released(const sockets::lent_block& offered) noexcept {
    return std::any_of(offered.pages().begin(), offered.pages().end(),
                       [](const detail::placed_page& page) { return page.memory.expired(); });
  }

  void forget_released() {
    if (open_.size() < 2 * open_at_last_count_) return;
    for (auto next = open_.begin(); next != open_.end();) {
      const auto entry = next++;
      if (!is_released(entry->second)) continue;
      numbers_.erase({entry->second.span().base, entry->second.span().size});
      open_.erase(entry);
    }
    open_at_last_count_ = open_.size();
  }

  std::mutex mutex_;
  std::map<std::uint64_t, sockets::lent_block> open_;
  std::map<std::pair<std::uintptr_t, std::size_t>, std::uint64_t> numbers_;  ///< By address and size.
  std::size_t open_at_last_count_ = 0;
};

}  // namespace cupool::python
