// One pool, with what PyTorch and CuPy expect of an allocator on top of it.
#pragma once

#include <atomic>
#include <src/host/overflow_pages.hpp>

#include "blocking.hpp"
#include "loose_blocks.hpp"

namespace cupool::python {

/// Of the memory beside a pool's cache: what sleeps or has overflowed.
struct absent_bytes {
  std::size_t reserved = 0, live = 0;
  std::size_t on_host = 0;  ///< Of the live bytes.
};

struct peak_bytes {
  std::size_t live = 0, reserved = 0;
};

/// Keeps memory beside the cache, which a trim or a shortage should get back.
struct memory_keeper {
  /// Says whether it gave any. It may wait for the device, unless it knows of an open capture.
  virtual bool reclaim() = 0;
  virtual absent_bytes absent() = 0;
  /// Lets in the devices that the cache has let in since.
  virtual void follow_peers() = 0;
  /// Null unless the pool has checks.
  virtual detail::checker* checks() = 0;

 protected:
  ~memory_keeper() = default;
};

/// A pool, as the frameworks use it. To them the null stream is the legacy one.
class framework_pool {
 public:
  /// The PyTorch backend's part of this pool, if it has one.
  std::atomic<memory_keeper*> keeper{nullptr};

  framework_pool(const pool_access& pool, capture_log& captures)
      : pool_{pool}, captures_{captures}, books_{pool.settings().device} {
    // A data loader's workers can read what `cudaHostAlloc` gave their parent.
    pool.share_with_children();
    pool.set_observer(&books_);
    pool.set_out_of_memory_handler([this](const out_of_memory&) {
      const bool helped = reclaim();
      if (helped) books_.count(&figures::retries);
      return helped;
    });
  }
  framework_pool(const framework_pool&) = delete;
  framework_pool& operator=(const framework_pool&) = delete;
  ~framework_pool() { pool_.set_observer(nullptr); }

  [[nodiscard]] const pool_access& pool() const noexcept { return pool_; }
  [[nodiscard]] int device() const noexcept { return pool_.settings().device; }

  [[nodiscard]] inventory& books() noexcept { return books_; }
  [[nodiscard]] loose_blocks& loose() noexcept { return loose_; }
  [[nodiscard]] capture_log& captures() noexcept { return captures_; }

  /// With the private pools.
  pool_statistics statistics() {
    pool_statistics now = pool_.statistics();
    if (!detail::driver_usable()) return now;
    const inventory::totals all = books_.read_totals();
    const pool_statistics dedicated = pool_.dedicated_statistics();
    memory_keeper* const backend = keeper;
    const absent_bytes away = backend != nullptr ? backend->absent() : absent_bytes{};
    const std::size_t live_elsewhere =
        away.live + (pool_.is_asleep() ? now.live_bytes - dedicated.live_bytes : now.host_bytes);
    now.live_bytes = all.live.current + dedicated.live_bytes;
    now.host_bytes += away.on_host;
    now.reserved_bytes += detail::saturating_minus(all.in_arenas, away.reserved);
    now.cached_bytes =
        std::min(all.reserved.current - all.live.current + dedicated.cached_bytes,
                 now.reserved_bytes -
                     std::min(now.reserved_bytes, detail::saturating_minus(now.live_bytes, live_elsewhere)));
    now.peak_reserved_bytes = std::max({now.peak_reserved_bytes, now.reserved_bytes, all.peak_on_device});
    now.peak_live_bytes = all.live.peak + dedicated.peak_live_bytes;
    now.allocations = all.allocations + dedicated.allocations;
    return now;
  }

  /// Since the pool was made, provided that this is also called before each reset of its peaks.
  peak_bytes lifetime_peaks() {
    const pool_statistics now = statistics();
    const std::lock_guard lock{peaks_mutex_};
    peaks_ = {std::max(peaks_.live, now.peak_live_bytes), std::max(peaks_.reserved, now.peak_reserved_bytes)};
    return peaks_;
  }

  /// What to ask of the pool. Both frameworks' own allocators give multiples of 512 bytes, so aligned, and
  /// kernels may count on it.
  [[nodiscard]] std::size_t padded(std::size_t bytes) const noexcept {
    return !pool_.takes_exact_sizes() && bytes <= SIZE_MAX / 2 ? detail::round_up(bytes, 512) : bytes;
  }

  /// Enters a block that the cache has just given.
  receipt enter(void* pointer, block_entry entry, const call_site& site = {}) {
    entry.size = detail::round_up(entry.requested, pool_.settings().caching ? 512 : detail::granule);
    return books_.add_block(address_of(pointer), entry, site);
  }

  /// Under the rules of `loose_blocks`. Takes any size but zero.
  template <class Blocking = as_it_is>
  void* allocate_loosely(torch_stream stream, std::size_t bytes, overflow to_host = overflow::allowed,
                         Blocking blocking = {}) {
    detail::require_driver_usable();
    const pool_access::stream_on_device on{pool_, stream.handle};
    block_entry entry{0, bytes, stream.handle};
    entry.stream_lasts = stream.lasts;
    entry.stream_id = loose_blocks::id_of(on.get());
    void* const pointer = loose_.allocate(entry, padded(bytes), to_host, blocking);
    enter(pointer, entry);
    return pointer;
  }

  template <class Blocking = as_it_is>
  void deallocate_loosely(void* pointer, Blocking blocking = {}) noexcept {
    if (pointer == nullptr) return;
    if (!detail::driver_usable()) return detail::note_late_free(pointer);
    try {
      pool_.note_free(pointer);
      const std::optional<inventory::freed_block> freed = books_.begin_free(address_of(pointer));
      if (!freed) return blocking([&] { pool_.deallocate(nullptr, pointer, 0); });
      loose_.free(pointer, freed->entry, blocking);
    } catch (const std::exception& error) {
      detail::report({pointer, 0, error.what()});
    }
  }

  /// In stream order.
  template <class Blocking>
  void* allocate(CUstream stream, std::size_t bytes, Blocking blocking) {
    detail::require_driver_usable();
    const pool_access::stream_on_device on{pool_, stream};
    void* const pointer = allocate_from(pool_, on.get(), padded(bytes), blocking);
    if (pointer != nullptr) enter(pointer, {0, bytes, stream});
    return pointer;
  }

  template <class Blocking>
  void* allocate_sync(std::size_t bytes, Blocking blocking) {
    void* const pointer = allocate_from(pool_, nullptr, padded(bytes), blocking);
    if (pointer != nullptr) enter(pointer, {0, bytes});
    return pointer;
  }

  template <class Blocking = as_it_is>
  void deallocate(CUstream stream, void* pointer, std::size_t bytes, Blocking blocking = {}) noexcept {
    if (!detail::driver_usable()) return detail::note_late_free(pointer);
    try {
      books_.begin_free(address_of(pointer));
      const pool_access::stream_on_device on{pool_, stream};
      deallocate_to(pool_, on.get(), pointer, padded(bytes), blocking);
    } catch (const std::exception& error) {
      detail::report({pointer, bytes, error.what()});
    }
  }

  /// A whole allocation, or else a block that has overflowed. Any stream can use either at once.
  void* allocate_dedicated(std::size_t bytes) try {
    return pool_.allocate_dedicated(bytes);
  } catch (const out_of_memory&) {
    if (pool_.overflow_size() == 0) throw;
    return allocate_sync(bytes, as_it_is{});
  }

  /// Its reuse follows the work of all streams.
  void free_dedicated(void* pointer) {
    if (!detail::driver_usable()) return detail::note_late_free(pointer);
    if (pool_.free_dedicated_later(pointer)) return;
    pool_.note_free(pointer);
    if (const std::optional<inventory::freed_block> freed = books_.begin_free(address_of(pointer)))
      loose_.free_for_nobody(pointer, freed->entry);
  }

  void trim_to(std::size_t bytes) {
    detail::require_driver_usable();
    reclaim();
    trim_cache_to(bytes);
    trim_host_pages();
  }

  std::vector<detail::checker*> checkers() {
    std::vector<detail::checker*> all = pool_.checkers();
    memory_keeper* const backend = keeper;
    if (detail::checker* const beside = backend != nullptr ? backend->checks() : nullptr)
      all.push_back(beside);
    return all;
  }

  void trim_host_pages() {
    if (detail::overflow_pages* const pages = pool_.overflow()) pages->trim();
  }

  /// Until it and the private pools reserve at most `bytes`.
  void trim_cache_to(std::size_t bytes) {
    pool_.trim_on_device(detail::saturating_minus(bytes, books_.read_totals().in_arenas));
  }

  void wait_for_device() {
    books_.count(&figures::device_waits);
    pool_.wait_for_device();
  }

 private:
  bool reclaim() {
    memory_keeper* const backend = keeper;
    if (backend != nullptr) return backend->reclaim();
    const detail::between_captures pass;
    return pass && loose_.reclaim();
  }

  pool_access pool_;
  capture_log& captures_;
  inventory books_;
  loose_blocks loose_{pool_, books_, captures_};
  std::mutex peaks_mutex_;
  peak_bytes peaks_;
};

}  // namespace cupool::python
