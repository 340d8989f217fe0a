// The old addresses of pages that have moved. The driver unmaps at once, whatever still runs, so each stays
// until the work that may name it has ended.
//
// Such an address is an *alias*. A later miss or trim unmaps it.
#pragma once

#include <algorithm>
#include <list>
#include <utility>

#include "../core/pool_lock.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

struct page_alias {
  extent span;
  stream_heap* user = nullptr;
  std::uint64_t epoch = 0;  ///< Of `user`.
};

class alias_list {
 public:
  [[nodiscard]] bool empty() const noexcept CUPOOL_LOCKED { return aliases_.empty(); }

  /// Takes the first of `made`, which the caller has allocated ahead, so that nothing fails once pages have
  /// moved.
  void add(std::list<page_alias>& made) noexcept CUPOOL_LOCKED {
    stream_heap& user = *made.front().user;
    user.last_return = std::max(user.last_return, made.front().epoch);
    aliases_.splice(aliases_.end(), made, made.begin());
  }

  /// Says whether there were any, and so whether it released the mutex.
  bool unmap_finished(pool_lock& lock) noexcept CUPOOL_LOCKED {
    std::list<page_alias> ended;
    const stream_heap* polled = nullptr;
    for (auto next = aliases_.begin(); next != aliases_.end();) {
      const auto alias = next++;
      stream_heap& user = *alias->user;
      if (alias->epoch > user.finished_epoch() && std::exchange(polled, &user) != &user) poll_fences(user);
      if (alias->epoch <= user.finished_epoch()) ended.splice(ended.end(), aliases_, alias);
    }
    if (ended.empty()) return false;
    lock.unlocked([&] {
      for (const page_alias& alias : ended) lock.cache.can.remapper->unmap(alias.span);
    });
    return true;
  }

  /// They cost no memory, but keep blocks from growing into holes.
  [[nodiscard]] bool need_a_context_fence(const cache_core& cache) const noexcept CUPOOL_LOCKED {
    std::size_t bytes = 0;
    for (const page_alias& alias : aliases_)
      bytes +=
          alias.user->is_loose && alias.epoch > alias.user->context_fences.fenced() ? alias.span.size : 0;
    return bytes > std::max(least_for_context_fence, cache.store.bytes() / loose_aliases_divisor);
  }

 private:
  std::list<page_alias> aliases_ CUPOOL_POOL_GUARDED;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
