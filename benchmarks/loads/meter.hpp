#pragma once

#include <atomic>

#include "stopwatch.hpp"

namespace cupool::loads {

/// Times and counts the calls that any threads make to another provider.
class meter final : public provider {
 public:
  explicit meter(provider& inner) : inner_{inner} {}

  void* allocate(cudaStream_t stream, std::size_t bytes) override {
    const stopwatch call;
    try {
      void* const block = inner_.allocate(stream, bytes);
      raise(slowest_ms_, call.elapsed().count());
      raise(peak_live_bytes_, live_bytes_ += bytes);
      return block;
    } catch (const std::bad_alloc&) {
      raise(slowest_ms_, call.elapsed().count());
      ++refusals_;
      throw;
    }
  }
  void deallocate(cudaStream_t stream, void* block, std::size_t bytes) override {
    live_bytes_ -= bytes;
    const stopwatch call;
    inner_.deallocate(stream, block, bytes);
    raise(slowest_ms_, call.elapsed().count());
  }

  void* allocate_pinned(std::size_t bytes) override { return inner_.allocate_pinned(bytes); }
  void deallocate_pinned(cudaStream_t stream, void* block, std::size_t bytes) override {
    inner_.deallocate_pinned(stream, block, bytes);
  }
  std::size_t peak_device_bytes() override { return inner_.peak_device_bytes(); }

  /// They cover device memory only.
  [[nodiscard]] figures readings() const {
    return {{"slowest_call_ms", slowest_ms_.load()},
            {"refusals", refusals_.load()},
            {"peak_live_mib", in_mebibytes(peak_live_bytes_)}};
  }

 private:
  template <class T>
  static void raise(std::atomic<T>& most, T value) {
    T known = most;
    while (known < value && !most.compare_exchange_weak(known, value)) continue;
  }

  provider& inner_;
  std::atomic<double> slowest_ms_{0};
  std::atomic<unsigned> refusals_{0};
  std::atomic<std::size_t> live_bytes_{0};
  std::atomic<std::size_t> peak_live_bytes_{0};
};

}  // namespace cupool::loads
