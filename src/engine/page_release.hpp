// Unmapping: the old addresses of pages that have moved, and free pages that the pool should not keep.
//
// The driver unmaps at once, whatever still runs. So only finished memory is ever unmapped.
#pragma once

#include "collect.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Unmaps the aliases whose work has ended. Says whether there were any, and so whether it released the
/// mutex.
inline bool unmap_aliases(pool_lock& lock) noexcept CUPOOL_LOCKED {
  cache_state& cache = lock.cache;
  std::list<page_alias> ended;
  const stream_heap* polled = nullptr;
  for (auto next = cache.aliases.begin(); next != cache.aliases.end();) {
    const auto alias = next++;
    stream_heap& user = *alias->user;
    if (alias->epoch > user.finished_epoch() && std::exchange(polled, &user) != &user) poll_fences(user);
    if (alias->epoch <= user.finished_epoch()) ended.splice(ended.end(), cache.aliases, alias);
  }
  if (ended.empty()) return false;
  lock.unlocked([&] {
    for (const page_alias& alias : ended) cache.pages->unmap(alias.span);
  });
  return true;
}

/// Whole pages in the heap's free blocks, until they make `enough`. A new hole keeps blocks from merging, so
/// those at the ends of runs come first. Among equals the highest do, which leaves the older addresses as
/// they are.
inline std::vector<free_stretch> free_pages_of(cache_state& cache, stream_heap& owner, std::size_t enough,
                                               const block* except = nullptr) CUPOOL_LOCKED
    CUPOOL_REQUIRES(owner.lock) {
  std::vector<free_stretch> found;
  if (enough == 0) return found;
  std::vector<block*> blocks;
  owner.blocks().search_runs(cache.pages != nullptr ? zone : 1, [&](block& roomy) {
    if (&roomy != except) blocks.push_back(&roomy);
    return false;
  });
  const auto rank = [](const block* item) {
    return std::pair{item->lower == &item->parent->edge || item->upper == &item->parent->edge, item->address};
  };
  std::sort(blocks.begin(), blocks.end(), [&](const block* a, const block* b) { return rank(a) > rank(b); });
  for (auto roomy = blocks.begin(); roomy != blocks.end() && enough != 0; ++roomy) {
    const extent pages = cache.runs->whole_pages_in((*roomy)->span(), enough);
    if (pages.size != 0) found.push_back({*roomy, pages});
    enough = saturating_minus(enough, pages.size);
  }
  return found;
}

/// A page that is partly live cannot be released. So that its free part does not make a full pool refuse what
/// the driver's would serve, this takes such parts off the books until `needed` fits the limit. Follows
/// `release_pages`.
inline void set_scraps_aside(cache_state& cache, std::size_t needed) CUPOOL_LOCKED {
  stream_heap& orphans = cache.heaps.orphans();
  const heap_lock locked{orphans};
  std::vector<block*> scraps;
  const std::size_t lacking = saturating_minus(needed, cache.store.room());
  const std::size_t most = most_scraps_aside - cache.store.aside_bytes();
  std::size_t bytes = 0;
  orphans.blocks().search_runs(1, [&](block& roomy) {
    if (bytes >= lacking || bytes + roomy.size > most) return true;
    scraps.push_back(&roomy);
    bytes += roomy.size;
    return false;
  });
  if (bytes < lacking) return;
  for (block* scrap : scraps) {
    segment& run = isolate(cache, orphans, *scrap, scrap->span());
    orphans.blocks().withhold(run);
    cache.store.set_aside(run);
  }
}

inline void take_back_scraps(cache_state& cache) noexcept CUPOOL_LOCKED {
  while (segment_store::map::node_type record = cache.store.take_back())
    restore_run(cache, std::move(record));
}

/// Gives the orphans' heap all free memory of runs that has finished. A page can lie in that of several
/// heaps.
inline void gather_free_pages(pool_lock& lock) CUPOOL_LOCKED {
  cache_state& cache = lock.cache;
  take_back_scraps(cache);
  for (stream_heap& item : cache.heaps.all()) poll_fences(item);  // Each can drop holds in any other.
  for (stream_heap& item : cache.heaps.all()) {
    give_back(lock, item, nullptr, [](const segment& idle) { return idle.from_runs(); });
    hand_over_finished(cache, item, cache.heaps.orphans(), [](extent) { return false; });
  }
  tidy_orphans(cache);
}

/// Returns them at the next flush.
inline void give_back_pages(pool_lock& lock, stream_heap& owner,
                            const std::vector<free_stretch>& finished) CUPOOL_LOCKED
    CUPOOL_REQUIRES(owner.lock) {
  for (const free_stretch& pages : finished) {
    segment& run = isolate(lock.cache, owner, *pages.within, pages.span);
    owner.blocks().withhold(run);
    lock.give_back(run, nullptr);
  }
}

/// Gives the machine at least `excess` bytes of free pages, as far as they have finished. Releases the mutex.
/// On plain allocations, it waits for the whole device if there are any.
inline void release_pages(pool_lock& lock, std::size_t excess) CUPOOL_LOCKED {
  cache_state& cache = lock.cache;
  if (cache.runs == nullptr) return;
  if (excess != 0) {
    gather_free_pages(lock);
    stream_heap& orphans = cache.heaps.orphans();
    const heap_lock locked{orphans};
    give_back_pages(lock, orphans, free_pages_of(cache, orphans, excess));
  }
  unmap_aliases(lock);
  lock.flush();
}

/// For a threshold that was lowered below the pages that are mapped: releases what it can. Until that is
/// enough, no free on pages is a hit.
inline void shrink_to_threshold(pool_lock& lock) CUPOOL_LOCKED {
  cache_state& cache = lock.cache;
  if (cache.pages == nullptr) return;
  if (cache.store.over_threshold()) release_pages(lock, cache.store.bytes_over_threshold());
  const bool over = cache.store.over_threshold();
  if (std::exchange(cache.shrinks_pages, over) == over) return;
  for (auto& [base, item] : cache.store.all()) {
    const heap_lock locked{owner_of(item)};
    if (item.from_runs()) item.one_off = over;
  }
}

}  // namespace detail
CUPOOL_END_NAMESPACE
