// Cutting and joining a heap's runs, and turning segments on pages into runs and back.

#include <algorithm>
#include <cupool/detail/heap/heap.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

void heap::add_run(segment& fresh) noexcept {
  CUPOOL_ASSERT(fresh.owner == nullptr && fresh.is_run() && fresh.from_runs());
  index_of(fresh.kind).insert(open(fresh, fresh.span(), fresh.newest_zone_stamp()));
}

/// Gives `upper` the stamps of `lower` from `at`. If it throws, `lower` has not changed.
inline void split_stamps(segment& lower, std::uintptr_t at, segment& upper) {
  std::vector<std::uint64_t>& stamps = lower.stamps;
  upper.stamps.assign(stamps.begin() + static_cast<std::ptrdiff_t>(lower.zone_of(at)), stamps.end());
  stamps.resize(zones_in({lower.base, at - lower.base}));
  // Or each small piece of a large run would keep room for all its stamps.
  if (4 * stamps.size() < stamps.capacity()) stamps.shrink_to_fit();
}

void heap::split_run(block& roomy, std::uintptr_t at, segment& upper) {
  segment& lower = *roomy.parent;
  CUPOOL_ASSERT(owns(roomy) && lower.is_run() && upper.owner == nullptr);
  CUPOOL_ASSERT(at - roomy.address <= roomy.size && lower.base < at && at < lower.span().end());
  table_.reserve(1);
  if (keeps_zone_stamps_) split_stamps(lower, at, upper);

  block* first = at == roomy.address ? &roomy : roomy.upper;
  if (at != roomy.address && at != roomy.span().end()) {
    CUPOOL_ASSERT(roomy.state == block::status::free);
    free_index& index = index_of(lower.kind);
    index.remove(roomy);
    first = &split(roomy, at - roomy.address);
    index.insert(roomy);
    index.insert(*first);
  }
  disown(lower);
  upper.base = at;
  upper.size = lower.span().end() - at;
  upper.kind = lower.kind;
  upper.origin = lower.origin;
  upper.one_off = lower.one_off;
  upper.allocation = lower.allocation;
  lower.size -= upper.size;

  hand_blocks(*first, upper);
  own(lower);
  own(upper);
}

void heap::join_runs(segment& lower, segment& upper) {
  CUPOOL_ASSERT(lower.owner == this && upper.owner == this && stash_ == nullptr);
  CUPOOL_ASSERT(lower.is_run() && upper.is_run() && lower.span().end() == upper.base);
  const std::size_t shared = lower.zone_of(upper.base);
  if (keeps_zone_stamps_) lower.stamps.resize(shared + upper.stamps.size());
  for (std::size_t i = 0; i < upper.stamps.size(); ++i)
    lower.stamps[shared + i] = std::max(lower.stamps[shared + i], upper.stamps[i]);

  disown(lower);
  disown(upper);
  block& last = *lower.edge.lower;
  lower.size += upper.size;
  hand_blocks(upper.first(), lower);
  if (last.state == block::status::free && last.upper->state == block::status::free) {
    free_index& index = index_of(lower.kind);
    index.remove(last);
    index.remove(*last.upper);
    absorb_upper(last);
    index.insert(last);
  }
  own(lower);
}

bool heap::extend(block& item, std::size_t size) {
  CUPOOL_ASSERT(stash_ == nullptr && owns(item) && item.parent->is_run() &&
                item.state == block::status::live);
  CUPOOL_ASSERT(size % granule == 0 && round_up(size, block_spacing) >= item.size);
  const std::size_t before = item.live_size(), added = round_up(size, block_spacing) - item.size;
  if (added != 0) {
    block& above = *item.upper;
    if (above.state != block::status::free || above.size < added) return false;
    table_.reserve(1);
    free_index& index = index_of(segment_kind::run);
    index.remove(above);
    if (above.size > added) index.insert(split(above, added));
    item.parent->free_bytes -= added;
    free_run_bytes_ -= added;
    absorb_upper(item);
  }
  item.padded = item.size != size;
  live_bytes_ += size - before;
  return true;
}

block& heap::split_live(block& item, std::size_t size) {
  CUPOOL_ASSERT(stash_ == nullptr && owns(item) && item.parent->is_run() &&
                item.state == block::status::live);
  CUPOOL_ASSERT(item.hold_count == 0 && size != 0 && size < item.size && size % block_spacing == 0);
  table_.reserve(1);
  block& rest = split(item, size);
  rest.state = block::status::live;
  rest.hold_count = 0;
  rest.tag = block_tag::none;
  rest.padded = std::exchange(item.padded, false);
  enlist(rest);
  ++item.parent->used;
  return rest;
}

block& heap::solidify(segment& idle_run, segment_kind kind) noexcept {
  CUPOOL_ASSERT(idle_run.is_run());
  idle_run.first().stamp = static_cast<std::uint32_t>(idle_run.newest_zone_stamp());
  index_of(idle_run.kind).remove(idle_run.first());
  disown(idle_run);
  idle_run.kind = kind;

  own(idle_run);
  index_of(kind).insert(idle_run.first());
  return idle_run.first();
}

void heap::dissolve(segment& idle) noexcept {
  CUPOOL_ASSERT(idle.owner == this && idle.idle() && idle.from_runs() && !idle.is_run());
  const std::uint64_t stamp = stamp_of(idle.first());
  std::fill(idle.stamps.begin(), idle.stamps.end(), stamp);
  if (stamp == stamp_) stamped_run_bytes_ += idle.size;
  index_of(idle.kind).remove(idle.first());
  disown(idle);
  idle.kind = segment_kind::run;
  idle.starts.reset();
  own(idle);
  index_of(idle.kind).insert(idle.first());
}

void heap::relocate(segment& withheld_run, std::uintptr_t base) noexcept {
  CUPOOL_ASSERT(withheld_run.is_run() && withheld_run.first().size == withheld_run.size);
  CUPOOL_ASSERT(withheld_run.first().state == block::status::withheld &&
                (withheld_run.base | base) % zone == 0);
  withheld_run.first().address = withheld_run.base = base;
}

void heap::hand_blocks(block& first, segment& to) noexcept {
  segment& from = *first.parent;
  block& last = *from.edge.lower;
  for (block* item = &first; item != &from.edge; item = item->upper) {
    const std::size_t free = item->state == block::status::free ? item->size : 0;
    const std::size_t used = free == 0 ? 1 : 0, withheld = item->state == block::status::withheld ? 1 : 0;
    from.used -= used, from.withheld -= withheld, from.free_bytes -= free;
    to.used += used, to.withheld += withheld, to.free_bytes += free;
    item->parent = &to;
  }
  from.edge.lower = first.lower;
  first.lower->upper = &from.edge;
  first.lower = to.edge.lower != nullptr ? to.edge.lower : &to.edge;
  first.lower->upper = &first;
  last.upper = &to.edge;
  to.edge.lower = &last;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
