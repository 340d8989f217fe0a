// What a heap does besides a hit.

#include <cupool/detail/heap/heap.hpp>

#include "../base/require.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

block* heap::take(std::size_t size, std::size_t alignment) {
  if (alignment <= granule) return take(size);
  settle();
  const std::size_t padded = padded_size(size, alignment);
  const segment_kind kind = kind_for(padded);
  block* const found =
      kind == segment_kind::large ? index_of(kind).find_exact(padded) : best_fit(kind, size, alignment);
  return found != nullptr ? &take_from(*found, size, alignment) : nullptr;
}

block* heap::best_fit(segment_kind kind, std::size_t size, std::size_t alignment) noexcept {
  const std::size_t padded = padded_size(size, alignment);
  const free_index& index = index_of(kind);
  block* const tight = index.find(size);
  return tight == nullptr || tight->has_room(size, alignment) ? tight : index.find(padded);
}

block& heap::take_from(block& roomy, std::size_t size, std::size_t alignment) {
  CUPOOL_ASSERT(owns(roomy) && roomy.has_room(size, alignment));
  table_.reserve(2);
  free_index& index = index_of(roomy.parent->kind);
  index.remove(roomy);
  const std::size_t gap = round_up(roomy.address, alignment) - roomy.address;
  if (gap == 0) return carve(index, roomy, size);
  block& aligned = split(roomy, gap);
  index.insert(roomy);
  return carve(index, aligned, size);
}

block* heap::find_live_around(segment& parent, std::uintptr_t address) {
  constexpr std::size_t longest_walk =
      32;  // In used blocks. An index would cost such a segment's hits more than it saves.
  CUPOOL_ASSERT(stash_ == nullptr && parent.owner == this && address - parent.base < parent.size);
  block* item = table_.find(address);
  // A run has few blocks for its size, and each cut or join would spoil its index.
  if (item == nullptr && (parent.used <= longest_walk || parent.is_run())) {
    item = parent.find_block([&](const block& b) { return address - b.address < b.size; });
  } else if (item == nullptr) {
    if (parent.starts == nullptr) {
      parent.starts = std::make_unique<start_index>(parent.size / granule);
      parent.for_each_block([&](const block& b) {
        if (b.state == block::status::live) parent.starts->insert(parent.granules_below(b.address));
      });
    }
    const std::size_t start = parent.starts->at_or_below(parent.granules_below(address));
    if (start != start_index::none) item = table_.find(parent.base + start * granule);
  }
  const bool inside =
      item != nullptr && item->state == block::status::live && address - item->address < item->live_size();
  return inside ? item : nullptr;
}

void heap::withhold(block& item) noexcept {
  CUPOOL_ASSERT(stash_ == nullptr && owns(item) && item.state == block::status::live);
  live_bytes_ -= item.live_size();
  delist(item);
  item.state = block::status::withheld;
  ++item.parent->withheld;
}

void heap::withhold_free(block& item) noexcept {
  CUPOOL_ASSERT(owns(item) && item.state == block::status::free);
  if (item.parent->kind != segment_kind::whole) index_of(item.parent->kind).remove(item);
  item.state = block::status::withheld;
  item.hold_count = 0;
  ++item.parent->withheld;
  count_as_used(item);
}

void heap::withhold(segment& idle) noexcept {
  CUPOOL_ASSERT(idle.idle());
  withhold_free(idle.first());
}

void heap::withhold_all(segment& unused) noexcept {
  CUPOOL_ASSERT(!unused.has_live_blocks());
  while (block* item = unused.find_block([](const block& b) { return b.state == block::status::withheld; })) {
    item->hold_count = 0;
    reinstate(*item);
  }
  withhold(unused);
}

void heap::reinstate(block& item) noexcept {
  CUPOOL_ASSERT(owns(item) && item.state == block::status::withheld && item.hold_count == 0);
  --item.parent->withheld;
  if (item.parent->kind != segment_kind::whole) return merge(item);
  count_as_free(item);
  item.state = block::status::free;
}

block& heap::add(segment& fresh, std::uint64_t stamp, std::size_t size, std::size_t alignment) {
  CUPOOL_ASSERT(fresh.owner == nullptr && stamp <= stamp_ && padded_size(size, alignment) <= fresh.size);
  const bool whole = fresh.kind == segment_kind::whole;
  block& only = open(fresh, whole ? extent{round_up(fresh.base, alignment), size} : fresh.span(), stamp);
  if (whole) return make_live(only, size);
  index_of(fresh.kind).insert(only);
  return take_from(only, size, alignment);
}

block& heap::open(segment& fresh, extent span, std::uint64_t stamp) noexcept {
  block& only = table_.new_record() = {};
  only.address = span.base;
  only.size = fresh.free_bytes = span.size;
  only.lower = only.upper = &fresh.edge;
  only.parent = &fresh;
  only.stamp = static_cast<std::uint32_t>(stamp);
  only.state = block::status::free;
  fresh.edge.lower = fresh.edge.upper = &only;
  own(fresh);
  return only;
}

void heap::remove(segment& gone) noexcept {
  CUPOOL_ASSERT(gone.owner == this && gone.first().upper == &gone.edge);
  CUPOOL_ASSERT(gone.first().state == block::status::withheld && gone.first().hold_count == 0);
  table_.recycle(gone.first());
  disown(gone);
}

void heap::adopt(segment& moved, std::uint64_t stamp) {
  heap& from = *moved.owner;
  CUPOOL_ASSERT(&from != this && stash_ == nullptr && from.stash_ == nullptr);
  std::size_t records = 0;
  moved.for_each_block([&](block&) { ++records; });
  std::vector<std::uint64_t> stamps(moved.from_runs() && keeps_zone_stamps_ ? zones_in(moved.span()) : 0,
                                    stamp);
  table_.expect(records);

  from.disown(moved);
  moved.birth = 0;
  moved.stamps.swap(stamps);
  moved.for_each_block([&](block& item) {
    item.stamp = static_cast<std::uint32_t>(stamp);
    if (item.state == block::status::live) {
      from.table_.remove(item);
      from.live_bytes_ -= item.live_size();
      table_.insert(item);
      live_bytes_ += item.live_size();
    } else if (item.state == block::status::free && moved.kind != segment_kind::whole) {
      from.index_of(moved.kind).remove(item);
      index_of(moved.kind).insert(item);
    }
  });
  from.table_.forget(records);
  own(moved);
}

void heap::stamp_every_block() noexcept {
  for (segment& owned : segments_) {
    CUPOOL_ASSERT(!owned.is_run());
    owned.for_each_block([&](block& item) { item.stamp = static_cast<std::uint32_t>(stamp_); });
  }
}

void heap::validate() const {
  std::size_t records = 0, live = 0, live_bytes = 0, idle = 0, free_bytes = 0, idle_bytes = 0, kept_bytes = 0;
  std::size_t runs = 0, free_run_bytes = 0;
  std::array<std::size_t, 5> owned_bytes{}, free_blocks{};
  for (const segment& owned : segments_) {
    const auto kind = static_cast<std::size_t>(owned.kind);
    const bool whole = owned.kind == segment_kind::whole;
    std::uintptr_t end = whole ? owned.first().address : owned.base;
    std::size_t used = 0, withheld = 0, unused_bytes = 0;
    owned.for_each_block([&](const block& item) {
      require_rule(item.parent == &owned && item.upper->lower == &item, "a segment's blocks form a ring");
      require_rule(item.address == end && item.size != 0, "blocks neither overlap nor leave a gap");
      end += item.size;
      ++records;
      if (item.state == block::status::free) {
        require_rule(item.upper->state != block::status::free, "free neighbours are merged");
        ++free_blocks[index_number(owned.kind)];
        unused_bytes += item.size;
        return;
      }
      ++used;
      withheld += item.state == block::status::withheld ? 1 : 0;
      if (item.state != block::status::live) return;
      require_rule(table_.find(item.address) == &item, "a live block is in the table");
      const std::size_t start = owned.granules_below(item.address);
      require_rule(
          owned.starts == nullptr || owned.starts->at_or_below(start + item.size / granule - 1) == start,
          "the index of starts has the live blocks, and nothing inside them");
      ++live;
      if (&item != stash_) live_bytes += item.live_size();
    });
    require_rule(owned.owner == this, "a segment knows its heap");
    require_rule(whole ? end <= owned.base + owned.size : end == owned.base + owned.size,
                 "blocks fill their segment");
    require_rule(!whole || owned.first().upper == &owned.edge, "a whole segment has one block");
    require_rule(owned.used == used && owned.withheld == withheld && owned.free_bytes == unused_bytes,
                 "a segment counts its used blocks and its free bytes");
    require_rule(
        owned.stamps.size() == (owned.from_runs() && keeps_zone_stamps_ ? zones_in(owned.span()) : 0),
        "a segment from a run has a stamp for each zone");
    owned_bytes[kind] += owned.size;
    runs += owned.is_run() ? 1 : 0;
    free_run_bytes += owned.is_run() ? unused_bytes : 0;
    if (owned.is_run()) continue;
    require_rule(!owned.idle() || owned.among_idle.linked, "an idle segment is listed");
    idle += owned.idle() ? 1 : 0;
    free_bytes += unused_bytes;
    idle_bytes += owned.idle() ? unused_bytes : 0;
    kept_bytes += owned.idle() || owned.touched == stamp_ ? unused_bytes : 0;
  }
  for (std::size_t kind = 0; kind < indexes_.size(); ++kind) {
    require_rule(indexes_[kind].validate() == free_blocks[kind], "every free block is in a bin");
  }
  require_rule(runs_ == runs && free_run_bytes_ == free_run_bytes, "a heap counts its runs");
  require_rule(idle_.size() == idle, "only idle segments are listed");
  require_rule(table_.count_live() == live, "only live blocks are in the table");
  require_rule(table_.records_in_use() == records, "no record is lost");
  require_rule(live_bytes_ == live_bytes && owned_bytes_ == owned_bytes && free_bytes_ == free_bytes &&
                   idle_bytes_ == idle_bytes && idle_or_touched_bytes_ == kept_bytes,
               "a heap's totals are the sums of its records");
}

}  // namespace detail
CUPOOL_END_NAMESPACE
