// The rules that hold whenever the pool's mutex is free. docs/architecture.md explains them.
#pragma once

#include <unordered_map>
#include "engine.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline void validate_role(stream_heap& item) CUPOOL_LOCKED CUPOOL_REQUIRES(item.lock) {
  const bool has_stream = item.role == heap_role::stream;
  require_rule(has_stream == (item.key != 0) && has_stream == (item.stream_id != stream_heap::no_stream),
               "a hit can find a heap only while it serves a stream");
  require_rule((item.role == heap_role::lane) == (item.graph != nullptr), "only a lane has a graph");
  require_rule(!has_stream || item.fence_limit <= item.allowance,
               "a heap skips fences only within its allowance");
  require_rule(item.role != heap_role::lane || item.runs() == 0, "no page of a graph can move");
  const bool has_anything = !item.segments().empty() || !item.holds.empty();
  require_rule(item.role != heap_role::spare || !(has_anything || item.fences.pending()),
               "a spare heap has nothing");
  const bool waits = item.role == heap_role::retired || (has_stream && !item.holds.empty());
  require_rule(!waits || item.among_waiting.linked,
               "a miss can find every heap that is retired or has holds");
}

inline void validate_epochs(stream_heap& item) CUPOOL_LOCKED CUPOOL_REQUIRES(item.lock) {
  item.fences.validate();
  item.context_fences.validate();
  require_rule(std::max(item.fences.fenced(), item.context_fences.fenced()) < item.epoch(),
               "only an epoch that has ended is fenced or completed");
  std::uint64_t before = item.fences.completed() + 1;
  for (const stream_heap::hold& hold : item.holds) {
    require_rule(before <= hold.epoch && hold.epoch <= item.epoch(),
                 "holds are for pending epochs, oldest first");
    before = hold.epoch;
  }
  if (item.role != heap_role::synchronous && item.role != heap_role::commons) return;
  for (const segment& owned : item.segments()) {
    require_rule(item.has_finished_with(owned), "a heap that has no stream has only finished memory");
  }
}

/// Loans and calls in progress have holds that no list shows, so a block may count more than are found.
inline void validate_holds(engine& cache) CUPOOL_LOCKED {
  std::unordered_map<const block*, std::uint32_t> found;
  const auto count = [&](const block& item) {
    require_rule(item.state != block::status::free, "a block with a hold is not free");
    require_rule(++found[&item] <= item.hold_count, "a block counts each of its holds");
  };
  for (stream_heap& item : cache.heaps.all()) {
    for (const stream_heap::hold& hold : item.holds) count(*hold.item);
  }
  cache.graphs.for_each_hold(count);
  cache.recorded.for_each_hold(count);
}

inline void validate(engine& cache) CUPOOL_UNLOCKED {
  const pool_guard guard{cache};
  std::size_t segments = 0, allowances = 0, total_allowance = 0, claims = 0, unused = 0, held = 0;
  std::size_t batches = 0, batched = 0;
  for (stream_heap& item : cache.heaps.all()) {
    const hit_lock lock{item};  // Unlike a heap_lock, it leaves the stash alone.
    item.blocks().validate();
    validate_role(item);
    validate_epochs(item);
    segments += item.segments().size();
    allowances += item.allowance != 0 ? 1 : 0;
    total_allowance += item.allowance;
    claims += item.claim;
    unused += item.unused;
    batches += item.batch.frees != 0 ? 1 : 0;
    batched += item.batch.weight;
    for (const stream_heap::hold& hold : item.holds) held += hold.bytes;
  }
  const ledger& books = cache.heaps.books();
  require_rule(claims == books.claims() && unused == books.unused() && held == books.held_bytes,
               "the ledger adds up");
  require_rule(batches == books.batches && batched == books.batched_bytes, "the batches add up");
  require_rule(
      allowances == cache.heaps.heaps_with_allowance() && total_allowance == cache.heaps.total_allowance(),
      "the allowances add up");
  cache.store.validate();
  std::size_t in_heaps = cache.store.bytes();
  for (const segment& owned : cache.heaps.commons().segments())
    in_heaps -= owned.is_run() ? owned.free_bytes : 0;
  require_rule(cache.store.has_transit() || cache.gauge.is_metered() ||
                   saturating_minus(in_heaps, granule) <= cache.store.limit(),
               "the commons keeps what exceeds the limit, unless the pool is metered");
  require_rule(segments == cache.store.all().size() + cache.store.returning(),
               "the heaps have the store's segments");
  validate_holds(cache);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
