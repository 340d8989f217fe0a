// Carrying a live block on pages to addresses where it has room to grow.
//
// Its whole pages are mapped there too. Its two ends can share a page with other blocks, so they are copied
// to new ones. Until all that has worked, the block stays as it is.
#pragma once

#include <array>

#include "../supply/attempt.hpp"
#include "mapping.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class block_carrier {
 public:
  /// The block is in a run of the attempt's heap, which is an eager stream's.
  block_carrier(attempt& current, alias_list& aliases, block& item) noexcept CUPOOL_LOCKED
      : attempt_{current},
        cache_{current.cache},
        aliases_{aliases},
        item_{item},
        old_{item.span()},
        whole_{cache_.can.remapper->whole_pages_in(old_, SIZE_MAX)} {}

  [[nodiscard]] bool is_worthwhile() const noexcept {
    return whole_.size >= std::max(least_pages_to_carry, old_.size / 2);
  }

  /// The new pages for its two ends.
  [[nodiscard]] std::size_t added_bytes() const noexcept {
    return round_up(tail(), zone) + round_up(head(), zone);
  }

  /// The block at its new address, below a hole for the attempt's request. Null if it stays.
  block* run() CUPOOL_LOCKED {
    const page_order order{{whole_}, round_up(tail(), zone), largest_page, round_up(head(), zone)};
    const std::size_t added = added_bytes();
    if (added > room_for_pages(cache_, cache_.store.capacity) || !is_at_hand()) return nullptr;

    const profiler_range range{"map pages"};
    // If this fails after the mapping, a copy may be queued. Only a wait for the device then ends the alias.
    std::list<page_alias> alias{{{}, &cache_.heaps.commons()}};
    try {
      {
        const segment_store::transit counted{cache_.store, added};
        attempt_.unlocked([&] { map_and_copy(order, alias.front().span); });
      }
      if (alias.front().span.size == 0) return nullptr;
      block* const moved = is_at_hand() ? &commit(alias.front()) : nullptr;
      alias.front().user = &attempt_.own_heap();  // The copy is on its stream, also if the block stays.
      attempt_.lock.fence(attempt_.own_heap());
      leave(alias);
      return moved;
    } catch (...) {
      if (alias.front().span.size != 0) leave(alias);
      throw;
    }
  }

 private:
  [[nodiscard]] std::size_t head() const noexcept { return whole_.base - old_.base; }
  [[nodiscard]] std::size_t tail() const noexcept { return old_.end() - whole_.end(); }

  /// Whoever has a hold knows the block by its record, and may use its old address.
  [[nodiscard]] bool is_at_hand() const noexcept CUPOOL_LOCKED {
    return &owner_of(item_) == &attempt_.own_heap() && item_.hold_count == 0;
  }

  /// Sets `mapped` as soon as there is a mapping.
  void map_and_copy(const page_order& order, extent& mapped) const CUPOOL_UNLOCKED {
    address_space& addresses = cache_.can.remapper->addresses;
    const std::size_t above = round_up(attempt_.wanted.size(), zone) + 2 * largest_page,
                      all = order.bytes() + above;
    const std::uintptr_t base = addresses.claim_there_or_anywhere({0, all});
    if (base == 0) return;
    addresses.give_back({base + order.bytes(), above});
    if (!cache_.can.remapper->fill(base, order)) return;
    mapped = {base, order.bytes()};

    CUstream stream = attempt_.wanted.stream->handle;
    const std::uintptr_t middle = base + order.new_bytes_below;
    copy_on(stream, middle - head(), old_.base, head());
    copy_on(stream, middle + whole_.size, whole_.end(), tail());
  }

  /// Makes the addresses of `alias` a run that has the block, and the old ones of the whole pages the alias.
  block& commit(page_alias& alias) CUPOOL_LOCKED {
    stream_heap& own = attempt_.own_heap();
    const heap_lock lock{own};
    heap& blocks = own.blocks();
    segment_store::map::node_type record = cache_.store.blank();
    record.mapped().base = alias.span.base;
    record.mapped().size = alias.span.size;
    record.mapped().stamps.assign(alias.span.size / zone, own.epoch());
    std::array<segment_store::map::node_type, 2> cuts{cache_.store.blank(), cache_.store.blank()};
    for (segment_store::map::node_type& cut : cuts) cut.mapped().stamps.reserve(item_.parent->stamps.size());
    blocks.prepare_to_carry();  // Nothing fails from here on: nobody would free the pieces of a block.

    const std::size_t size = item_.live_size(), gap = round_up(head(), zone) - head();

    block& middle = head() != 0 ? blocks.split_live(item_, head()) : item_;
    block* const last = tail() != 0 ? &blocks.split_live(middle, whole_.size) : nullptr;
    segment& left =
        isolate(cache_, own, middle, whole_, [&] { return std::move(cuts[cuts[0].empty() ? 1 : 0]); });
    const auto free = [&](block& piece) {
      blocks.stamp(piece);
      blocks.withhold(piece);
      blocks.reinstate(piece);
    };
    if (head() != 0) free(item_);
    if (last != nullptr) free(*last);
    blocks.withhold(middle);
    cache_.store.begin_return(left);
    blocks.remove(left);
    cache_.store.end_return(left);

    block& first = blocks.take_from(open_run(cache_, own, std::move(record)).first(), gap + size, granule);
    block& moved = gap != 0 ? blocks.split_live(first, gap) : first;
    if (gap != 0) free(first);
    alias.span = whole_;
    return moved;
  }

  void leave(std::list<page_alias>& alias) noexcept CUPOOL_LOCKED {
    alias.front().epoch = alias.front().user->epoch();
    aliases_.add(alias);
  }

  attempt& attempt_;
  cache_core& cache_;
  alias_list& aliases_;
  block& item_;
  const extent old_;
  const extent whole_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
