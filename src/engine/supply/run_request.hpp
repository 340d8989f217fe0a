// What a miss needs from runs, and taking that from the free blocks of its own heap and of the commons.
// Nothing here releases the pool's mutex.
#pragma once

#include <algorithm>
#include <vector>

#include "../core/commons.hpp"
#include "supplier.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class run_request;

/// Keeps blocks of very different sizes apart: one that lives long would keep the other's memory from going
/// back.
struct placement {
  enum class fit { never, at_a_pinch, good };
  [[nodiscard]] virtual fit judge(const run_request& wanted,
                                  const block& roomy) const noexcept CUPOOL_LOCKED = 0;

 protected:
  ~placement() = default;
};

class run_request {
 public:
  attempt& current;
  const bool exhausted;
  const std::size_t size;  ///< Of the free block that it needs.
  block* const grown;      ///< If there is one, that must lie right above this live block.

  /// A block that belongs in a run needs only its own bytes. Any other gets a segment of `bytes` cut from
  /// one.
  run_request(attempt& asking, const placement& rules, std::size_t bytes, pressure how,
              block* growing = nullptr) noexcept
      : current{asking},
        exhausted{how == pressure::exhaustion},
        size{bytes},
        grown{growing},
        cache_{asking.cache},
        rules_{rules} {}

  [[nodiscard]] segment_kind kind() const noexcept CUPOOL_LOCKED {
    return grown != nullptr ? segment_kind::run : current.kind();
  }

  /// A graph can be launched on any stream, so a capture takes finished memory. Its lane has no runs, and so
  /// no page that it names ever moves. PyTorch never gives a small block the memory of a large one, and
  /// programs count on that, so a loose heap's small blocks take finished memory too.
  [[nodiscard]] bool takes_only_finished() const noexcept CUPOOL_LOCKED {
    return current.in_capture() || (kind() != segment_kind::run && own().is_loose);
  }

  /// Null unless memory that fits at least that well has room.
  void* take(placement::fit least) CUPOOL_LOCKED {
    least_ = least;
    stream_heap& to = own();
    const heap_lock lock{to};
    if (grown != nullptr) return extend(to);
    block* const roomy = takes_only_finished() ? nullptr : best_fit(to);
    if (segment* const piece = take_from_commons(to, roomy != nullptr ? roomy->size : SIZE_MAX))
      return hand_out(to, *piece);
    return roomy != nullptr ? cut(to, *roomy) : nullptr;
  }

  /// The same where free blocks of its heap and of the commons make room only together.
  void* take_across(placement::fit least) CUPOOL_LOCKED {
    if (grown != nullptr || takes_only_finished()) return nullptr;
    least_ = least;
    stream_heap& to = own();
    const heap_lock lock{to};
    extent best;
    to.blocks().search_runs(1, [&](const block& roomy) CUPOOL_UNANALYSED {
      const std::uintptr_t start = walk_down(roomy.address, *roomy.parent),
                           end = walk_up(roomy.span().end(), *roomy.parent);
      if (end - start >= size && suits(roomy) && (best.size == 0 || end - start < best.size))
        best = {start, end - start};
      return false;
    });
    block* const roomy = best.size != 0 && gather(to, {best.base, size}) ? best_fit(to) : nullptr;
    return roomy != nullptr ? cut(to, *roomy) : nullptr;
  }

  /// The free blocks within its reach that lie side by side at the end of `below`. Needs its
  /// heap's lock.
  [[nodiscard]] std::vector<block*> free_blocks_below(const segment& below) CUPOOL_LOCKED {
    least_ = placement::fit::never;
    std::vector<block*> found;
    walk_down(below.span().end(), below, [&](block& item) { found.push_back(&item); });
    return found;
  }

  /// The same for the one free block at the start of `above`. Null if there is none.
  [[nodiscard]] block* free_block_at_start_of(const segment& above) const noexcept CUPOOL_LOCKED {
    return run_at(above.base, above) != nullptr && above.first().state == block::status::free ? &above.first()
                                                                                              : nullptr;
  }

  /// Where the free memory within its reach ends, above the block that it grows. Needs its heap's lock.
  [[nodiscard]] std::uintptr_t reach_above_grown() CUPOOL_LOCKED {
    least_ = placement::fit::never;
    const block& last = grown->upper->state == block::status::free ? *grown->upper : *grown;
    return walk_up(last.span().end(), *grown->parent);
  }

 private:
  [[nodiscard]] stream_heap& own() const noexcept { return current.own_heap(); }

  [[nodiscard]] bool suits(const block& roomy) const noexcept CUPOOL_LOCKED {
    return exhausted || grown != nullptr || least_ == placement::fit::never ||
           rules_.judge(*this, roomy) >= least_;
  }

  /// The run at `address`, if the request may use it together with `beside`.
  [[nodiscard]] const segment* run_at(std::uintptr_t address,
                                      const segment& beside) const noexcept CUPOOL_LOCKED {
    const segment* const found = cache_.store.containing(address);
    if (found == nullptr || !found->is_run() || found->allocation.base != beside.allocation.base)
      return nullptr;
    const stream_heap& owner = owner_of(*found);
    return &owner == &cache_.heaps.commons() || (&owner == &own() && !takes_only_finished()) ? found
                                                                                             : nullptr;
  }

  // These two go from an end of the run `from` across the free blocks of its neighbours, and say how far they
  // got.
  template <class Visit>
  std::uintptr_t walk_down(std::uintptr_t at, const segment& from, Visit visit) const CUPOOL_LOCKED {
    for (const segment* run = &from; at == run->base || at == from.span().end();) {
      run = run_at(at - 1, from);
      if (run == nullptr || run->edge.lower->state != block::status::free || !suits(*run->edge.lower)) break;
      visit(*run->edge.lower);
      at = run->edge.lower->address;
    }
    return at;
  }
  [[nodiscard]] std::uintptr_t walk_down(std::uintptr_t at, const segment& from) const CUPOOL_LOCKED {
    return walk_down(at, from, [](block&) {});
  }
  [[nodiscard]] std::uintptr_t walk_up(std::uintptr_t at, const segment& from) const noexcept CUPOOL_LOCKED {
    for (const segment* run = &from; at == run->span().end();) {
      run = run_at(at, from);
      if (run == nullptr || run->first().state != block::status::free || !suits(run->first())) break;
      at = run->first().span().end();
    }
    return at;
  }

  block* best_fit(stream_heap& in) const CUPOOL_LOCKED CUPOOL_REQUIRES(in.lock) {
    block* found = nullptr;
    in.blocks().search_runs(
        size, [&](block& roomy) CUPOOL_UNANALYSED { return suits(roomy) && (found = &roomy) != nullptr; });
    return found;
  }

  /// Gives the heap a run of just the size, from a block that is smaller than `rival`.
  segment* take_from_commons(stream_heap& to, std::size_t rival) CUPOOL_LOCKED CUPOOL_REQUIRES(to.lock) {
    if (size > room_in_heaps(cache_)) return nullptr;
    stream_heap& commons = cache_.heaps.commons();
    const heap_lock lock{commons};
    block* const roomy = best_fit(commons);
    if (roomy == nullptr || roomy->size >= rival) return nullptr;
    segment& piece = isolate(cache_, commons, *roomy,
                             {roomy->address, std::min(round_up(size, block_spacing), roomy->size)});
    try {
      to.blocks().adopt(piece);
    } catch (const std::bad_alloc&) {
      join_neighbours(cache_, commons, piece);
      throw;
    }
    return &piece;
  }

  /// Makes `span` one free block of the heap. What is not its own there is free in the commons.
  bool gather(stream_heap& to, extent span) CUPOOL_LOCKED CUPOOL_REQUIRES(to.lock) {
    stream_heap& commons = cache_.heaps.commons();
    std::vector<free_stretch> parts;
    std::size_t bytes = 0;
    for (std::uintptr_t at = span.base; at < span.end();) {
      const segment& run = *cache_.store.containing(at);
      const std::uintptr_t end = std::min(round_up(span.end(), block_spacing), run.span().end());
      if (&owner_of(run) == &commons) {
        parts.push_back({at == run.base ? &run.first() : run.edge.lower, {at, end - at}});
        bytes += end - at;
      }
      at = end;
    }
    if (bytes > room_in_heaps(cache_)) return false;
    const heap_lock lock{commons};
    hand_over(cache_, commons, std::move(parts), to, 0);
    return true;
  }

  /// A segment comes from the top of the block, where a cut copies the fewest stamps.
  void* cut(stream_heap& to, block& roomy) CUPOOL_LOCKED CUPOOL_REQUIRES(to.lock) {
    if (kind() == segment_kind::run) return take_block(to, roomy);
    const std::uintptr_t end = roomy.span().end(), start = (end - size) / block_spacing * block_spacing;
    const std::uintptr_t base = std::max(start, roomy.address);
    return hand_out(to, isolate(cache_, to, roomy, {base, end - base}));
  }

  void* hand_out(stream_heap& to, segment& idle_run) CUPOOL_LOCKED CUPOOL_REQUIRES(to.lock) {
    if (kind() != segment_kind::run) {
      block& all = to.blocks().solidify(idle_run, kind());
      cache_.store.note_purpose(idle_run, kind());
      return take_block(to, all);
    }
    void* const found = take_block(to, idle_run.first());
    join_neighbours(cache_, to, idle_run);
    return found;
  }

  void* take_block(stream_heap& to, block& roomy) const CUPOOL_REQUIRES(to.lock) {
    return to.blocks().take_from(roomy, current.wanted.size(), current.wanted.alignment).pointer();
  }

  void* extend(stream_heap& to) CUPOOL_LOCKED CUPOOL_REQUIRES(to.lock) {
    const extent above{grown->span().end(), size};
    const bool done = &owner_of(*grown) == &to && reach_above_grown() >= above.end() && gather(to, above) &&
                      to.blocks().extend(*grown, grown->live_size() + current.wanted.size());
    return done ? grown->pointer() : nullptr;
  }

  cache_core& cache_;
  const placement& rules_;
  placement::fit least_ = placement::fit::good;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
