// One pool, with what PyTorch and CuPy expect of an allocator on top of it.
#pragma once

#include <atomic>
#include <cupool/detail/pool/access.hpp>

#include "graph_ledger.hpp"

namespace cupool::python {

/// A pool keeps no peak of its live bytes, which would make its streams share a counter.
class peak_counter {
 public:
  void add(std::size_t bytes) noexcept {
    const std::size_t now = now_ += bytes;
    std::size_t peak = peak_;
    while (peak < now && !peak_.compare_exchange_weak(peak, now)) {
    }
  }
  void remove(std::size_t bytes) noexcept { now_ -= bytes; }
  void reset() noexcept { peak_ = now_.load(); }
  [[nodiscard]] std::size_t peak() const noexcept { return peak_; }

 private:
  std::atomic<std::size_t> now_{0}, peak_{0};
};

/// A pool, as the frameworks use it. To them the null stream is the legacy one.
class framework_pool {
 public:
  explicit framework_pool(const pool_access& pool) : pool_{pool}, graphs_{pool} {
    pool.set_out_of_memory_handler(
        [this](const out_of_memory&) { return !graphs_.capturing() && graphs_.reclaim(); });
  }

  [[nodiscard]] const pool_access& pool() const noexcept { return pool_; }
  [[nodiscard]] int device() const noexcept { return pool_.settings().device; }
  [[nodiscard]] graph_ledger& graphs() noexcept { return graphs_; }
  [[nodiscard]] std::size_t peak_live_bytes() const noexcept { return live_.peak(); }

  void reset_peaks() {
    pool().set_attribute(attributes::reserved_mem_high, 0);
    live_.reset();
  }

  void* allocate(CUstream stream, std::size_t bytes) {
    detail::require_driver_usable();
    const pool_access::stream_on_device on{pool_, stream};
    void* const pointer = pool_.allocate(on.get(), padded(bytes));
    graphs_.after_allocation(pointer, on);
    live_.add(padded(bytes));
    return pointer;
  }

  void* allocate_sync(std::size_t bytes) {
    void* const pointer = pool_.allocate(nullptr, padded(bytes));
    live_.add(padded(bytes));
    return pointer;
  }

  void deallocate(CUstream stream, void* pointer, std::size_t bytes) noexcept {
    if (!detail::driver_usable()) return;
    try {
      const pool_access::stream_on_device on{pool_, stream};
      graphs_.before_free(pointer);
      live_.remove(padded(bytes));
      pool_.deallocate(on.get(), pointer, padded(bytes));
    } catch (const std::exception& error) {
      detail::report({pointer, bytes, error.what()});
    }
  }

  /// If `stream` is a default stream, it is that of the device of `user`.
  void record_stream(const void* pointer, CUstream stream, const framework_pool& user) const {
    const pool_access::stream_on_device on{user.pool_, stream};
    pool_.record_stream(pointer, on.get());
  }

  void trim_to(std::size_t bytes) {
    detail::require_driver_usable();
    graphs_.reclaim();
    pool().trim_to(bytes);
  }

 private:
  /// Both frameworks' own allocators give multiples of 512 bytes, so aligned, and kernels may count on it.
  /// Without the cache the size stays exact, for compute-sanitizer.
  [[nodiscard]] std::size_t padded(std::size_t bytes) const noexcept {
    return pool_.settings().caching && bytes <= SIZE_MAX / 2 ? detail::round_up(bytes, 512) : bytes;
  }

  pool_access pool_;
  graph_ledger graphs_;
  peak_counter live_;
};

}  // namespace cupool::python
