// Runs in the store and in their heaps: cutting a part out, joining neighbours, and changing heaps. None of
// it can block, or releases the pool's mutex.
#pragma once

#include <algorithm>
#include <vector>

#include "core.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Makes `part` of the block `roomy` a run of its own. Unless the block is free, that is all of it. It calls
/// `blank` for a record at each of its two cuts.
template <class Blank>
segment& isolate(cache_core& cache, stream_heap& owner, block& roomy, extent part, Blank blank) CUPOOL_LOCKED
    CUPOOL_REQUIRES(owner.lock) {
  const auto cut = [&](block& within, std::uintptr_t at) CUPOOL_LOCKED CUPOOL_REQUIRES(owner.lock) {
    segment_store::map::node_type record = blank();
    owner.blocks().split_run(within, at, record.mapped());
    return &cache.store.insert_part(std::move(record)).first();
  };
  block& piece = part.base != roomy.parent->base ? *cut(roomy, part.base) : roomy;
  if (part.end() != piece.parent->span().end()) cut(piece, part.end());
  return *piece.parent;
}

inline segment& isolate(cache_core& cache, stream_heap& owner, block& roomy, extent part) CUPOOL_LOCKED
    CUPOOL_REQUIRES(owner.lock) {
  return isolate(cache, owner, roomy, part, [&]() CUPOOL_LOCKED { return cache.store.blank(); });
}

/// Joins `run` to its neighbours, where those are runs of the same heap and allocation. Its record may then
/// be gone.
inline void join_neighbours(cache_core& cache, stream_heap& owner, segment& run) noexcept CUPOOL_LOCKED
    CUPOOL_REQUIRES(owner.lock) try {
  const auto join = [&](segment* lower, segment* upper) CUPOOL_LOCKED CUPOOL_REQUIRES(owner.lock) {
    if (lower == nullptr || upper == nullptr || lower->owner != upper->owner || !lower->is_run() ||
        !upper->is_run() || lower->allocation.base != upper->allocation.base)
      return;
    owner.blocks().join_runs(*lower, *upper);
    cache.store.erase_part(*upper);
  };
  join(&run, cache.store.containing(run.span().end()));
  join(cache.store.containing(run.base - 1), &run);
} catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): runs work apart too.
}

/// How a segment that was cut from a run goes back: it stays in its heap, as free memory for blocks of any
/// size.
inline void dissolve(cache_core& cache, stream_heap& owner, segment& idle) noexcept CUPOOL_LOCKED
    CUPOOL_REQUIRES(owner.lock) {
  cache.store.note_purpose(idle, segment_kind::run);
  owner.blocks().dissolve(idle);
  join_neighbours(cache, owner, idle);
}

/// Enters a record that is all free memory, and has its addresses and stamps. Needs `prepare_to_add`.
inline segment& open_run(cache_core& cache, stream_heap& owner,
                         segment_store::map::node_type record) noexcept CUPOOL_LOCKED
    CUPOOL_REQUIRES(owner.lock) {
  record.mapped().kind = segment_kind::run;
  record.mapped().origin = segment_origin::runs;
  segment& fresh = cache.store.insert(std::move(record));
  owner.blocks().add_run(fresh);
  return fresh;
}

/// Enters a withheld run that was hidden from the store, and makes it free.
inline void restore_run(cache_core& cache, segment_store::map::node_type record) noexcept CUPOOL_LOCKED {
  stream_heap& owner = owner_of(record.mapped());
  const heap_lock locked{owner};
  segment& run = cache.store.insert(std::move(record));
  owner.blocks().reinstate(run.first());
  join_neighbours(cache, owner, run);
}

/// Calls `visit` with each longest stretch of `roomy`, a free block in a run, whose stamps are at most
/// `epoch`.
template <class Visit>
void for_each_stretch(const block& roomy, std::uint64_t epoch, Visit visit) {
  const segment& run = *roomy.parent;
  if (run.stamps.empty()) return visit(roomy.span());
  const std::uintptr_t end = roomy.span().end();
  std::uintptr_t start = roomy.address;
  for (std::uintptr_t at = start, next = 0; at < end; at = next) {
    next = std::min(end, round_up(at + 1, zone));
    if (run.stamps[run.zone_of(at)] <= epoch) continue;
    if (start != at) visit(extent{start, at - start});
    start = next;
  }
  if (start != end) visit(extent{start, end - start});
}

/// A part of a free block in a run.
struct free_stretch {
  block* within = nullptr;
  extent span;
};

inline std::size_t bytes_of(const std::vector<free_stretch>& stretches) noexcept {
  std::size_t bytes = 0;
  for (const free_stretch& stretch : stretches) bytes += stretch.span.size;
  return bytes;
}

/// The stretches of at least `least` bytes in the heap's runs whose stamps are at most `epoch`, roughly from
/// the smallest up. They stay free for as long as the heap is locked.
inline std::vector<free_stretch> stretches_of(stream_heap& owner, std::uint64_t epoch,
                                              std::size_t least) CUPOOL_LOCKED CUPOOL_REQUIRES(owner.lock) {
  std::vector<free_stretch> found;
  owner.blocks().search_runs(least, [&](block& roomy) {
    for_each_stretch(roomy, epoch, [&](extent span) {
      if (span.size >= least) found.push_back({&roomy, span});
    });
    return false;
  });
  return found;
}

inline bool has_free_run_block(stream_heap& owner, std::size_t least) noexcept CUPOOL_REQUIRES(owner.lock) {
  bool found = false;
  owner.blocks().search_runs(least, [&](const block&) { return found = true; });
  return found;
}

/// Gives `to` stretches of `from`, at their addresses. There they get `stamp`, which must cover their work.
inline void hand_over(cache_core& cache, stream_heap& from, std::vector<free_stretch> given, stream_heap& to,
                      std::uint64_t stamp) CUPOOL_LOCKED CUPOOL_REQUIRES(from.lock) CUPOOL_REQUIRES(to.lock) {
  // A cut or a join takes time for the blocks above it. So cuts go from the top down, which also leaves the
  // lower stretches of a block their record, and joins from the bottom up.
  std::sort(given.begin(), given.end(),
            [](const auto& a, const auto& b) { return a.span.base > b.span.base; });
  for (const free_stretch& stretch : given) {
    segment& run = isolate(cache, from, *stretch.within, stretch.span);
    CUPOOL_ASSERT(&from != &to && (stamp != 0 || from.has_finished_with(run)));
    to.blocks().adopt(run, stamp);
  }
  for (auto stretch = given.rbegin(); stretch != given.rend(); ++stretch)
    join_neighbours(cache, to, *cache.store.containing(stretch->span.base));
}

}  // namespace detail
CUPOOL_END_NAMESPACE
