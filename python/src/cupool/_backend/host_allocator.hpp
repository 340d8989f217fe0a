// PyTorch's allocator of pinned tensors, over the engine.
#pragma once

#include <ATen/core/CachingHostAllocator.h>

#include <chrono>
#include <cstring>

#include "history.hpp"

namespace cupool::python {

class host_allocator final : public at::HostAllocator {
 public:
  /// There is one in a process. `stock` serves the `HostMemPool`s of the releases that have them.
  host_allocator(backend& shared, at::HostAllocator& stock) noexcept
      : shared_{shared}, memory_{shared.memory}, history_{shared.of_pinned}, stock_{stock} {
    instance = this;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    if (routes_to_stock != 0) return stock_.allocate(bytes);
    if (bytes == 0) return {nullptr, nullptr, &drop, c10::kCPU};
    const c10::DeviceIndex device = choose_device();
    const torch_stream stream =
        captures_ != 0 ? convert(c10::cuda::getCurrentCUDAStream(device)) : torch_stream{nullptr, device};
    const request wanted{bytes, stream, history_.site(history::detail::STATE)};
    const history::cause of_growth{wanted.site};
    const clock::time_point start = clock::now();
    try {
      const receipt block = memory_.allocate_pinned(wanted);
      if (block.grew) note_time(&at::HostStats::host_alloc_time, start);
      return {block.pointer, block.pointer, &drop, c10::kCPU};
    } catch (const std::bad_alloc& error) {
      C10_THROW_ERROR(OutOfMemoryError,
                      c10::str("CUDA out of memory. For pinned host memory, ", error.what()));
    }
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }

  bool record_event(void* pointer, void* context, c10::Stream stream) override {
    return memory_.record_pinned(pointer, convert(c10::cuda::CUDAStream{stream})) ||
           stock_.record_event(pointer, context, stream);
  }

  void empty_cache() override {
    const std::int64_t before = get_stats().num_host_free;
    const clock::time_point start = clock::now();
    const call_site site = history_.site(history::detail::ALL);
    const history::cause of_releases{site};
    memory_.empty_pinned_cache();
    if (get_stats().num_host_free > before) note_time(&at::HostStats::host_free_time, start);
    stock_.empty_cache();
  }

  at::HostStats get_stats() override {
    std::unique_lock lock{shared_.mutex};
    at::HostStats result = times_;
    lock.unlock();
    for (memory_books* books : memory_.pinned_books()) {
      const figures part = books->read_figures();
      add(result.active_requests, part.active_blocks.all);
      add(result.active_bytes, part.active_bytes.all);
      add(result.allocations, part.acquisitions);
      add(result.allocated_bytes, part.reserved_bytes.all);
    }
    result.num_host_alloc = result.allocations.allocated;
    result.num_host_free = result.allocations.freed;
    return result;
  }

  void reset_accumulated_stats() override {
    for (memory_books* books : memory_.pinned_books()) books->reset_totals();
    const std::lock_guard lock{shared_.mutex};
    for (auto* time : {&times_.host_alloc_time, &times_.host_free_time}) time->reset_accumulated();
  }

  void reset_peak_stats() override {
    for (memory_books* books : memory_.pinned_books()) books->reset_peaks();
    const std::lock_guard lock{shared_.mutex};
    for (auto* time : {&times_.host_alloc_time, &times_.host_free_time}) time->reset_peak();
  }

  // Only a capture calls these three. Pinned memory needs no private pool, since the cache ties a block to
  // each graph that uses it.

  void begin_allocate_to_pool(c10::MempoolId_t pool, std::function<bool(c10::Stream)> accepts) override {
    if (has_host_pools) stock_.begin_allocate_to_pool(pool, std::move(accepts));
    const torch_stream stream = convert(c10::cuda::getCurrentCUDAStream());
    memory_.device(stream.device).pools().mark_capture(pool, stream);
    ++captures_;
  }

  void end_allocate_to_pool(c10::MempoolId_t pool) override {
    if (has_host_pools) stock_.end_allocate_to_pool(pool);
    --captures_;
  }

  void release_pool(c10::MempoolId_t pool) override {
    if (has_host_pools) stock_.release_pool(pool);
  }

#if CUPOOL_TORCH_FROM(14)
  void record_history(bool on, theirs::CreateContextFn gather, std::size_t most_entries,
                      theirs::RecordContext when, bool clear) override {
    history_.configure(on, gather, most_entries, when, clear, {});
    shared_.update_listeners();
  }

  [[nodiscard]] bool is_history_enabled() const override { return history_.is_on(); }

  /// To PyTorch, a pinned segment is one block.
  std::vector<c10::CachingDeviceAllocator::HostSegmentInfo> get_segments() override {
    std::vector<c10::CachingDeviceAllocator::HostSegmentInfo> result = stock_.get_segments();
    for (memory_books* books : memory_.pinned_books()) {
      for (const segment_report& segment : books->snapshot(no_private_pool)) {
        std::size_t address = segment.address;
        for (const block_report& block : segment.blocks) {
          auto& info = result.emplace_back();
          info.address = std::exchange(address, address + block.size);
          info.size = block.size;
          info.allocated = block.state == block_report::status::live;
          info.active = block.state != block_report::status::free;
          info.context_when_allocated = convert(block.site);
#if CUPOOL_TORCH_FROM(16)
          info.requested_size = block.requested;
#endif
        }
      }
    }
    return result;
  }

  std::vector<history::entry> get_traces() override {
    std::vector<history::entry> result;
    for (memory_books* books : memory_.pinned_books()) history_.snapshot(*books, no_private_pool, &result);
    return result;
  }
#endif

#if CUPOOL_TORCH_FROM(16)
  void create_pool(c10::MempoolId_t pool) override { stock_.create_pool(pool); }
  int get_pool_use_count(c10::MempoolId_t pool) override { return stock_.get_pool_use_count(pool); }
  bool retain_pool(c10::MempoolId_t pool) override { return stock_.retain_pool(pool); }
  bool is_host_mem_pool(c10::MempoolId_t pool) override { return stock_.is_host_mem_pool(pool); }

  void begin_allocate_current_thread_to_pool(c10::MempoolId_t pool) override {
    stock_.begin_allocate_current_thread_to_pool(pool);
    ++routes_to_stock;
  }

  void end_allocate_current_thread_to_pool(c10::MempoolId_t pool) override {
    stock_.end_allocate_current_thread_to_pool(pool);
    --routes_to_stock;
  }
#endif

 private:
  using clock = std::chrono::steady_clock;

  static constexpr bool has_host_pools = CUPOOL_TORCH_FROM(16);
  static inline host_allocator* instance = nullptr;
  static inline thread_local int routes_to_stock = 0;

  static void drop(void* pointer) {
    if (pointer != nullptr)
      instance->memory_.free_pinned(pointer, instance->history_.site(history::detail::ALL));
  }

  /// The current one, unless that would start a context beside one that exists.
  c10::DeviceIndex choose_device() {
    const c10::DeviceIndex current = c10::cuda::current_device();
    if (current == last_device_) return current;
    return last_device_ = c10::cuda::getDeviceIndexWithPrimaryContext().value_or(current);
  }

  static void add(c10::CachingAllocator::Stat& sum, const counter& part) noexcept {
    sum = {sum.current + part.current, sum.peak + part.peak, sum.allocated + part.added,
           sum.freed + part.removed};
  }

  void note_time(c10::CachingAllocator::DurationStat at::HostStats::* which, clock::time_point start) {
    const auto taken = std::chrono::duration_cast<std::chrono::microseconds>(clock::now() - start);
    const std::lock_guard lock{shared_.mutex};
    (times_.*which).increase(taken.count());
  }

  backend& shared_;
  engine& memory_;
  history& history_;
  at::HostAllocator& stock_;
  std::atomic<c10::DeviceIndex> last_device_{-1};
  std::atomic<int> captures_{0};  ///< Too high after a failed capture, which costs only a question.
  at::HostStats times_;           ///< Guarded by the backend's mutex.
};

}  // namespace cupool::python
