// One pool, with what PyTorch and CuPy expect of an allocator on top of it.
#pragma once

#include <atomic>
#include <cupool/resources.hpp>
#include <mutex>

#include "graph_ledger.hpp"

namespace cupool::python {

/// Makes a default stream mean that of `home`'s device. Frameworks free with any device current, or none.
class on_device {
 public:
  on_device(detail::home_context& home, CUstream stream)
      : guard_{detail::is_default_stream(stream) && !is_current(home.device()) ? home.context() : nullptr} {}

 private:
  static bool is_current(int device) noexcept {
    CUdevice current = 0;
    return detail::driver().context_device(&current) == CUDA_SUCCESS && current == device;
  }

  detail::context_guard guard_;
};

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
  template <class Resource>
  explicit framework_pool(const Resource& resource)
      : resource_{resource}, state_{*detail::state_of(resource.pool())}, graphs_{state_} {
    pool().set_out_of_memory_handler(
        [this](const out_of_memory&) { return !graphs_.capturing() && graphs_.reclaim(); });
  }

  [[nodiscard]] const memory_pool_base& pool() const noexcept { return resource_.pool(); }
  [[nodiscard]] int device() const noexcept { return state_.home.device(); }
  [[nodiscard]] graph_ledger& graphs() noexcept { return graphs_; }
  [[nodiscard]] std::size_t peak_live_bytes() const noexcept { return live_.peak(); }

  void reset_peaks() {
    pool().set_attribute(attributes::reserved_mem_high, 0);
    live_.reset();
  }

  void* allocate(CUstream stream, std::size_t bytes) {
    detail::require_driver_usable();
    const on_device scope{state_.home, stream};
    void* const pointer = resource_.allocate(stream, padded(bytes));
    graphs_.after_allocation(pointer, stream_of(resource_, stream));
    live_.add(padded(bytes));
    return pointer;
  }

  void* allocate_sync(std::size_t bytes) {
    void* const pointer = resource_.allocate_sync(padded(bytes));
    live_.add(padded(bytes));
    return pointer;
  }

  void deallocate(CUstream stream, void* pointer, std::size_t bytes) noexcept {
    if (!detail::driver_usable()) return;
    try {
      const on_device scope{state_.home, stream};
      graphs_.before_free(pointer);
      live_.remove(padded(bytes));
      resource_.deallocate(stream, pointer, padded(bytes));
    } catch (const std::exception& error) {
      detail::report({pointer, bytes, error.what()});
    }
  }

  [[nodiscard]] bool contains(const void* pointer) const {
    const std::lock_guard lock{state_.mutex};
    return state_.store.containing(reinterpret_cast<std::uintptr_t>(pointer)) != nullptr;
  }

  /// If `stream` is a default stream, it is that of the device of `user`.
  void record_stream(const void* pointer, CUstream stream, const framework_pool& user) const {
    const on_device scope{user.state_.home, stream};
    resource_.record_stream(pointer, stream);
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
    return state_.properties.cache && bytes <= detail::largest_request ? detail::round_up(bytes, 512) : bytes;
  }

  detail::sliced_resource resource_;
  detail::pool_state& state_;
  graph_ledger graphs_;
  peak_counter live_;
};

}  // namespace cupool::python
