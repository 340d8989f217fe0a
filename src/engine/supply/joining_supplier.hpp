// Supply from plain allocations that can be joined. Unused ones that do not suit a request are joined, with
// each other or with new memory, so sizes that change leave nothing behind.
//
// Many become one for several such blocks. A few become one for a single block: in a short queue of changing
// sizes, blocks that share an allocation would leave gaps that none of them fits.
//
// One live block keeps all of its allocation. So a joined one is only a few times its request, and a small
// block stays out of a large one's for as long as the pool is near its live peak.
//
// The frameworks' pinned allocations can be joined, because they are shared mappings whose memory can be
// mapped a second time. Registering neighbours would not do, since a copy may not span two registrations. Nor
// would freeing and allocating again, since unregistering waits for the device.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "plain_supplier.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Like any other plain supplier, until its source can join.
class joining_supplier final : public plain_supplier {
 public:
  explicit joining_supplier(cache_core& cache) noexcept : plain_supplier{cache}, joiner_{*cache.can.joiner} {}

  void release(pool_lock& lock, std::size_t bytes, waiting for_device) override CUPOOL_LOCKED {
    plain_supplier::release(lock, bytes, for_device);
    for (auto entry = made_for_.begin(); entry != made_for_.end();)
      entry = cache_.store.containing(entry->first) == nullptr ? made_for_.erase(entry) : std::next(entry);
  }

 private:
  /// The largest page of any host. Memory that can be joined has no huge pages to fill.
  static constexpr std::size_t step = 64 * kibibyte;

  static std::size_t stepped(std::size_t bytes) noexcept { return std::max(zone, round_up(bytes, step)); }

  std::uint8_t choose_thrift() noexcept override CUPOOL_LOCKED {
    return joiner_.can_join() ? joining_thrift : plain_supplier::choose_thrift();
  }

  [[nodiscard]] fit judge(const run_request& wanted,
                          const block& roomy) const noexcept override CUPOOL_LOCKED {
    if (!joiner_.can_join()) return plain_supplier::judge(wanted, roomy);
    return is_for_larger(wanted, roomy) || would_leave_much(wanted, roomy) ? fit::at_a_pinch : fit::good;
  }

  [[nodiscard]] bool is_for_larger(const run_request& wanted,
                                   const block& roomy) const noexcept CUPOOL_LOCKED {
    const auto purpose = made_for_.find(roomy.parent->allocation.base);
    return purpose != made_for_.end() && purpose->second > far_larger_request * std::max(wanted.size, zone);
  }

  /// Of an unused allocation, once it is full of such blocks.
  [[nodiscard]] bool would_leave_much(const run_request& wanted,
                                      const block& roomy) const noexcept CUPOOL_LOCKED {
    return roomy.size == roomy.parent->allocation.size &&
           roomy.size % wanted.size > roomy.size / blocks_in_join && is_filling(wanted);
  }

  bool grow(run_request& wanted, growth how) override CUPOOL_LOCKED {
    if (!joiner_.can_join()) return plain_supplier::grow(wanted, how);
    const std::vector<free_stretch> unused = unused_allocations(SIZE_MAX);
    const std::size_t peak = slack_.peak_with(live_bytes(wanted));
    const std::size_t spare =
        saturating_minus(peak + peak / spare_parts_of_peak, cache_.store.counted_bytes());
    const bool must = how == growth::whatever_it_takes;
    std::vector<free_stretch> parts =
        must || is_filling(wanted) ? choose_group(wanted, unused) : std::vector<free_stretch>{};
    if (parts.empty() && must) parts = choose_for_one(wanted, unused);
    std::uintptr_t base = parts.empty() ? 0 : join(wanted, parts);
    if (base == 0 && (must || (stepped(wanted.size) <= spare && has_only_larger(wanted))))
      base = add_allocation(wanted.current.lock, wanted.size, padded_size(wanted, spare));
    if (base != 0) made_for_[base] = wanted.size;
    wanted.current.find_heap_again();
    return base != 0;
  }

  /// Whether all the room for the request is in allocations for far larger ones.
  [[nodiscard]] bool has_only_larger(const run_request& wanted) const CUPOOL_LOCKED {
    stream_heap& commons = cache_.heaps.commons();
    const heap_lock lock{commons};
    const std::vector<free_stretch> roomy = stretches_of(commons, 0, wanted.size);
    return !roomy.empty() &&
           std::all_of(roomy.begin(), roomy.end(), [&](const free_stretch& one) CUPOOL_UNANALYSED {
             return is_for_larger(wanted, *one.within);
           });
  }

  /// Until then, what its blocks leave unused is too little to matter.
  [[nodiscard]] bool is_filling(const run_request& wanted) const noexcept CUPOOL_LOCKED {
    const std::size_t live = live_bytes(wanted);
    return live - wanted.current.wanted.size() > slack_.peak_with(live) / filling_parts_of_peak;
  }

  [[nodiscard]] std::size_t padded_size(const run_request& wanted,
                                        std::size_t spare) const noexcept CUPOOL_LOCKED {
    const std::size_t padded =
        std::min({live_bytes(wanted) / steps_in_growth, largest_padded_allocation, spare});
    return stepped(std::max(wanted.size, padded - padded % wanted.size));
  }

  /// Enough for several such blocks, and each far less than that. Empty if there are not so many.
  static std::vector<free_stretch> choose_group(const run_request& wanted,
                                                const std::vector<free_stretch>& unused) {
    const std::size_t enough = blocks_in_join * wanted.size;
    std::vector<free_stretch> parts;
    std::size_t bytes = 0;
    for (const free_stretch& one : unused) {
      if (bytes < enough && 2 * one.span.size <= enough && one.span.size % step == 0)
        bytes += parts.emplace_back(one).span.size;
    }
    return bytes >= enough ? parts : std::vector<free_stretch>{};
  }

  /// As much of what is too small as one such block can use.
  static std::vector<free_stretch> choose_for_one(const run_request& wanted,
                                                  const std::vector<free_stretch>& unused) {
    std::vector<free_stretch> parts;
    std::size_t left = stepped(wanted.size);
    for (const free_stretch& one : unused) {
      if (one.span.size <= left && one.span.size % step == 0) left -= parts.emplace_back(one).span.size;
    }
    return parts;
  }

  /// Zero if it fails. Each join leaves its parts' registrations behind, so it makes something clearly larger
  /// than any of them: no memory is then joined often.
  std::uintptr_t join(const run_request& wanted, const std::vector<free_stretch>& parts) CUPOOL_LOCKED {
    const profiler_range range{"grow"};
    pool_lock& lock = wanted.current.lock;
    std::size_t bytes = std::max(wanted.size, bytes_of(parts));
    for (const free_stretch& part : parts)
      bytes = std::max(bytes, part.span.size + part.span.size / least_join_gain);
    bytes = stepped(bytes);
    const std::size_t added = bytes - bytes_of(parts);
    if (added > cache_.store.room()) return 0;
    segment_store::map::node_type record = cache_.store.blank();
    extent made{0, bytes};
    {
      hidden_runs hidden{cache_};
      for (const free_stretch& part : parts) hidden.add(part);
      const segment_store::transit counted{cache_.store, added};
      made.base = lock.unlocked([&] { return joiner_.join(hidden.spans, bytes); });
      if (made.base == 0) return 0;
      for (const extent part : hidden.spans) made_for_.erase(part.base);
      hidden.forget();
    }
    record.mapped().allocation = made;
    add_to_commons(lock, std::move(record), made);
    return made.base;
  }

  /// Free runs of the commons that no other thread can have. They return at its end.
  class hidden_runs {
   public:
    std::vector<extent> spans;

    explicit hidden_runs(cache_core& cache) CUPOOL_LOCKED : cache_{cache}, commons_{cache.heaps.commons()} {}
    hidden_runs(const hidden_runs&) = delete;
    hidden_runs& operator=(const hidden_runs&) = delete;
    ~hidden_runs() CUPOOL_UNANALYSED {
      for (segment* run : runs_) restore_run(cache_, cache_.store.recall(*run));
    }

    /// `whole` is all of its run.
    void add(const free_stretch& whole) CUPOOL_LOCKED {
      spans.push_back(whole.span);
      segment& run = *runs_.emplace_back(whole.within->parent);
      const heap_lock lock{commons_};
      commons_.blocks().withhold(run);
      cache_.store.begin_return(run);
    }

    void forget() noexcept CUPOOL_LOCKED {
      const heap_lock lock{commons_};
      for (segment* run : std::exchange(runs_, {})) {
        commons_.blocks().remove(*run);
        cache_.store.end_return(*run);
      }
    }

   private:
    cache_core& cache_;
    stream_heap& commons_;
    std::vector<segment*> runs_;
  };

  allocation_joiner& joiner_;
  std::map<std::uintptr_t, std::size_t> made_for_
      CUPOOL_POOL_GUARDED;  ///< The size of each allocation's first request.
};

}  // namespace detail
CUPOOL_END_NAMESPACE
