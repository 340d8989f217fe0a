#pragma once

#include "kernels.hpp"
#include "processes.hpp"
#include "support/require_gpu.hpp"

namespace cupool::test {

/// A non-blocking stream that can be held up, and can check data.
class gpu_stream {
 public:
  gpu_stream() {
    require_gpu();
    REQUIRE_CUDA(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    // Never freed, since cudaFreeHost waits for the whole GPU.
    REQUIRE_CUDA(cudaMallocHost(reinterpret_cast<void**>(&words_), sizeof *words_));
    words_->open = words_->differs = 0;
    load_kernels();
  }
  gpu_stream(const gpu_stream&) = delete;
  ~gpu_stream() {
    let_go();
    cudaStreamDestroy(stream_);
  }

  operator cudaStream_t() const noexcept { return stream_; }
  operator cuda::stream_ref() const noexcept { return stream_; }

  /// Keeps the stream busy until let_go().
  void hold_up(void* overwriting = nullptr) {
    words_->open = 0;
    spin(stream_, &words_->open, overwriting);
  }
  void let_go() noexcept { words_->open = 1; }
  bool busy() const noexcept { return cudaStreamQuery(stream_) == cudaErrorNotReady; }

  /// Queues a comparison, whose verdict all_matched() gives.
  void expect(const void* p, std::size_t bytes, std::uint64_t seed) {
    compare(stream_, p, bytes, seed, &words_->differs);
  }
  void expect(const ipc::buffer& buffer, std::uint64_t seed) { expect(buffer.data(), buffer.size(), seed); }

  bool all_matched() {
    return cudaStreamSynchronize(stream_) == cudaSuccess && cudaGetLastError() == cudaSuccess &&
           std::exchange(words_->differs, 0) == 0;
  }

 private:
  struct words {
    volatile unsigned long long open;
    unsigned long long differs;
  };

  cudaStream_t stream_ = nullptr;
  words* words_ = nullptr;
};

inline constexpr int variants_with_handles = 4, pool_variants = variants_with_handles + 1;

/// Calls `body` with a resource of a fresh shareable pool: device and pinned, cached and not.
template <class Body>
void for_each_pool_with_handles(Body body, std::size_t cap = 0) {
  for (const bool cache : {true, false}) {
    CAPTURE(cache);
    {
      INFO("device pool");
      device_memory_pool pool{0, shareable(cache, cap)};
      body(device_memory_resource{pool});
    }
    INFO("pinned pool");
    pinned_memory_pool pool{shareable(cache, cap)};
    body(pinned_memory_resource{pool});
  }
}

/// The same, and then with a pool on pages.
template <class Body>
void for_each_pool(Body body, std::size_t cap = 0) {
  for_each_pool_with_handles(body, cap);
  INFO("pool on pages");
  body(device_memory_resource{device_memory_pool{0, shareable_pages(cap)}});
}

/// Allocates, fills, sends, and frees at once.
template <class Resource>
void send_pattern(ipc::channel& channel, const Resource& resource, std::size_t bytes, std::uint64_t seed,
                  cudaStream_t stream) {
  void* p = resource.allocate(stream, bytes);
  fill(stream, p, bytes, seed);
  channel.send(resource, p, bytes, stream, ipc::as_metadata(seed), patience);
  resource.deallocate(stream, p, bytes);
}

}  // namespace cupool::test
