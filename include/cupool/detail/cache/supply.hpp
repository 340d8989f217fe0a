// A miss: find memory in the heap, in other heaps or at the driver, without waiting for anybody's work.
#pragma once

#include <cupool/detail/cache/collect.hpp>
#include <cupool/detail/driver/profiler.hpp>
#include <optional>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

struct request {
  std::size_t bytes;
  std::size_t alignment;
  /// Empty for memory that is usable at once, and so on any stream.
  std::optional<stream_identity> stream;

  [[nodiscard]] std::size_t size() const noexcept { return round_up(bytes, granule); }
  [[nodiscard]] std::size_t padded() const noexcept { return padded_size(size(), alignment); }
};

/// One attempt at a request. Holds the pool's mutex, except during the driver calls that can block.
class supply {
 public:
  supply(cache_state& cache, const request& wanted)
      : cache_{cache}, wanted_{wanted}, lock_{cache}, heap_{&find_heap()} {}

  /// Null if the pool or the machine is full.
  void* ordinary() {
    heap_->missed_after_robbery = heap_->robbed;
    if (void* found = take()) return found;
    const std::vector<stream_heap*> donors = collect(lock_, heaps_per_miss);
    if (heap_->role == heap_role::lane) graph_set::accept_handovers(*heap_, *wanted_.stream);
    if (void* found = take()) return found;

    const std::size_t size = cache_.store.rules.segment_size(wanted_.padded(), owned_bytes());
    if (cache_.store.rules.cache_limit != 0) {
      for (stream_heap* donor : donors) {
        if (void* found = adopt_from(*donor, size)) return found;
      }
      make_way(donors, size);
    }
    // On a nearly full machine, going straight to the exact size would make every allocation a miss.
    for (std::size_t asked = size;; asked = std::max(wanted_.padded(), round_up(asked / 4, granule))) {
      if (void* found = grow(asked)) return found;
      if (asked == wanted_.padded()) return nullptr;
      heap_ = &find_heap();
    }
  }

  /// Gives up speed for room: any free block will do, and everything idle goes back to the driver.
  void* pressed() {
    if (heap_->role == heap_role::stream) lock_.fence(*heap_);
    flush();
    for (stream_heap& item : cache_.heaps.all()) {
      cache_.heaps.poll(item);
      heap_set::request_fence(item);
    }
    const std::vector<stream_heap*> donors = collect(lock_);
    if (void* found = scavenge(*heap_)) return found;
    for (stream_heap* donor : donors) {
      if (void* found = donor != heap_ ? scavenge(*donor) : nullptr) return found;
    }

    give_back_finished(lock_);
    give_back(lock_, *heap_, ordered_heap(), [](segment&) { return true; });
    lock_.unlocked([&] { driver().stream_synchronize.checked(cache_.home.service_stream()); });
    heap_ = &find_heap();
    return grow(wanted_.padded());
  }

 private:
  static constexpr std::size_t heaps_per_miss = 64;

  static void* pointer_to(const block& item) noexcept { return reinterpret_cast<void*>(item.address); }

  stream_heap& find_heap() {
    if (wanted_.stream && wanted_.stream->ordinary()) return lock_.heap_of(*wanted_.stream);
    if (wanted_.stream && wanted_.stream->capturing()) return cache_.graphs.lane_of(*wanted_.stream);
    return cache_.heaps.host();
  }

  void flush() {
    if (lock_.flush()) heap_ = &find_heap();
  }

  /// The request's heap if the driver may be given its stream.
  [[nodiscard]] stream_heap* ordered_heap() const noexcept {
    return heap_->role == heap_role::stream ? heap_ : nullptr;
  }

  [[nodiscard]] std::size_t owned_bytes() const noexcept {
    return heap_->owned_bytes(kind_for(wanted_.padded()));
  }

  void* take() {
    const heap_lock lock{*heap_};
    const block* const found = heap_->take(wanted_.size(), wanted_.alignment);
    return found != nullptr ? pointer_to(*found) : nullptr;
  }

  /// Needs the lock of the heap that has `source`.
  void* move_and_take(block& source) {
    stream_heap& donor = owner_of(*source.home);
    std::optional<heap_lock> lock;
    if (&donor != heap_) {
      lock.emplace(*heap_);
      heap_->adopt(*source.home);
      cache_.heaps.activate(*heap_);
      donor.robbed = true;
    }
    return pointer_to(heap_->take_from(source, wanted_.size(), wanted_.alignment));
  }

  /// A heap that is in use keeps its last small segment: passing that to and fro would save next to nothing.
  static bool can_spare(const stream_heap& donor, const segment& idle) noexcept {
    return !donor.missed_after_robbery || idle.kind != segment_kind::small ||
           donor.owned_bytes(segment_kind::small) > idle.size;
  }

  /// Takes over an idle segment of about `size`, or one with a gap from a heap whose stream seems to be gone.
  void* adopt_from(stream_heap& donor, std::size_t size) {
    if (&donor == heap_ || donor.segments().empty()) return nullptr;
    const bool abandoned =
        donor.role != heap_role::host && donor.allowance == 0 && !donor.missed_after_robbery;
    if (abandoned || has_idle_segments(donor)) cache_.heaps.poll(donor);

    const heap_lock lock{donor};
    for (segment& idle : donor.idle_segments()) {
      if (idle.kind == kind_for(wanted_.padded()) && idle.size <= 2 * size && donor.has_finished_with(idle) &&
          can_spare(donor, idle) && idle.first().has_room(wanted_.size(), wanted_.alignment)) {
        return move_and_take(idle.first());
      }
    }
    if (!abandoned || heap_->role == heap_role::lane) return nullptr;
    block* const gap = donor.best_fit(wanted_.size(), wanted_.alignment);
    const bool usable = gap != nullptr && gap->home->used != 0 && donor.has_finished_with(*gap->home);
    return usable ? move_and_take(*gap) : nullptr;
  }

  /// Walks every block of `donor` that this request may have.
  void* scavenge(stream_heap& donor) {
    const heap_lock lock{donor};
    for (segment& item : donor.segments()) {
      if (item.kind == segment_kind::dedicated) continue;
      if (&donor != heap_ && !donor.has_finished_with(item)) continue;
      // The driver can put an idle segment to better use, and a graph would keep all of it.
      if (item.used == 0 && item.keeps == 0 && donor.role != heap_role::lane &&
          item.size > wanted_.padded()) {
        continue;
      }
      // A graph takes whole segments only, so that each of its blocks comes from its capture.
      if (&donor != heap_ && heap_->role == heap_role::lane && item.used != 0) continue;
      block* const gap =
          item.find_block([&](block& b) { return b.has_room(wanted_.size(), wanted_.alignment); });
      if (gap != nullptr) return move_and_take(*gap);
    }
    return nullptr;
  }

  /// Returns idle segments that are of no use to the request. The driver can remap them into the new one.
  void make_way(const std::vector<stream_heap*>& donors, std::size_t size) {
    const segment_store& store = cache_.store;
    // Below the pool's peak, keeping them costs no memory and saves the next miss.
    if (store.bytes() + size <= store.peak_bytes() && size <= store.room_in_cache()) return;

    // Small and large segments make way for each other only when that frees much, or they would take turns.
    const std::size_t small = heap_->owned_bytes(segment_kind::small);
    const std::size_t large = heap_->owned_bytes(segment_kind::large);
    const bool any_kind = std::min(small, large) > std::max(32 * mebibyte, (small + large) / 32);
    std::size_t returned = give_back(lock_, *heap_, ordered_heap(), [&](segment& idle) {
      return any_kind || idle.kind == kind_for(wanted_.padded());
    });

    for (stream_heap* donor : donors) {
      if (donor == heap_) continue;
      give_back(lock_, *donor, ordered_heap(), [&](segment& idle) {
        if (returned >= size || !can_spare(*donor, idle)) return false;
        returned += idle.size;
        return true;
      });
    }
  }

  void* grow(std::size_t size) {
    const profiler_range range{"grow"};
    flush();  // What is going back makes room.
    segment_store& store = cache_.store;
    size =
        std::max(wanted_.padded(), std::min({size, store.room(), store.room_in_cache()}) / granule * granule);
    if (size > store.room()) return nullptr;
    // A capture reuses its memory whatever the limit, or a long one would need the sum of its allocations.
    const bool dedicated = size > store.rules.largest_segment ||
                           (size > store.room_in_cache() && heap_->role != heap_role::lane);

    segment_store::map::node_type record = segment_store::blank();
    segment& fresh = record.mapped();
    fresh.size = size;
    fresh.kind = dedicated ? segment_kind::dedicated : kind_for(wanted_.padded());
    CUstream stream = ordered_heap() != nullptr ? heap_->stream : nullptr;
    // The exact size lets compute-sanitizer see an overrun of a single byte.
    if (!order(fresh, dedicated ? padded_size(wanted_.bytes, wanted_.alignment) : size, stream))
      return nullptr;

    void* result = nullptr;
    try {
      heap_ = &find_heap();
      const heap_lock lock{*heap_};
      heap_->prepare_to_add();
      // The driver's memory may still be in use by work that is queued on the stream.
      if (ordered_heap() != nullptr) fresh.stamp = heap_->epoch();
      result = pointer_to(heap_->add(store.insert(std::move(record)), wanted_.size(), wanted_.alignment));
    } catch (...) {
      lock_.unlocked([&] { driver().pool_free(fresh.base, stream); });
      throw;
    }
    cache_.heaps.activate(*heap_);
    if (ordered_heap() != nullptr) lock_.fence(*heap_);
    return result;
  }

  /// Asks the driver with the mutex released: a gibibyte of pinned memory takes a quarter of a second. A null
  /// `stream` asks for memory that is usable at once, and becomes the service stream.
  bool order(segment& fresh, std::size_t bytes, CUstream& stream) {
    cache_.store.begin_order(fresh.size);
    try {
      fresh.base = lock_.unlocked([&] { return allocate_from_driver(bytes, stream); });
    } catch (...) {
      cache_.store.end_order(fresh.size);
      throw;
    }
    cache_.store.end_order(fresh.size);
    return fresh.base != 0;
  }

  /// Zero if the driver has no room.
  CUdeviceptr allocate_from_driver(std::size_t bytes, CUstream& stream) const {
    const bool needed_at_once = stream == nullptr;
    if (needed_at_once) stream = cache_.home.service_stream();
    CUdeviceptr base = 0;
    const CUresult allocated = driver().pool_allocate(&base, bytes, cache_.native, stream);
    if (allocated == CUDA_ERROR_OUT_OF_MEMORY) return 0;
    if (allocated != CUDA_SUCCESS) throw_cuda_error(allocated, driver().pool_allocate.symbol);
    if (const CUresult synchronized = needed_at_once ? driver().stream_synchronize(stream) : CUDA_SUCCESS) {
      driver().pool_free(base, stream);
      throw_cuda_error(synchronized, driver().stream_synchronize.symbol);
    }
    return base;
  }

  cache_state& cache_;
  const request& wanted_;
  pool_lock lock_;
  stream_heap* heap_;  ///< May change hands while the mutex is released.
};

}  // namespace detail
CUPOOL_END_NAMESPACE
