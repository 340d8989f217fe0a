// cupool on each backing, the runtime's allocators, and the floor.
#include <algorithm>
#include <array>
#include <atomic>
#include <cupool/cupool.hpp>
#include <cupool/runtime.hpp>
#include <mutex>
#include <optional>

#include "provider.hpp"

namespace cupool::programs {
namespace {

memory_pool_properties backed_by(backing source, size_limit limit = {}) {
  memory_pool_properties properties;
  properties.backing = source;
  properties.max_pool_size = limit.bytes;
  return properties;
}

void check_allocation(cudaError_t status) {
  if (status != cudaErrorMemoryAllocation) return check(status);
  cudaGetLastError();  // The caller may carry on.
  throw std::bad_alloc{};
}

/// Those that a program gets if it sets none. Call this before setting any.
const std::pair<device_memory_pool, pinned_memory_pool>& first_default_pools() {
  static const std::pair pools{default_device_pool(), default_pinned_pool()};
  return pools;
}

template <backing Source>
class from_cupool final : public provider {
 public:
  explicit from_cupool(needs wanted) {
    if (wanted == needs::device_memory) return;
    const auto& [default_device, default_pinned] = first_default_pools();
    if (wanted == needs::runtime_calls && Source == backing::driver_pool) {
      default_device.set_attribute(attributes::reserved_mem_high, 0);
      device_ = device_memory_resource{default_device};
      pinned_.emplace(default_pinned);
    } else {  // Pages are device memory only.
      pinned_.emplace(
          pinned_memory_pool{backed_by(Source == backing::pages ? backing::driver_pool : Source)});
    }
    set_default_pool(device_.pool());
    set_default_pool(pinned_->pool());
  }
  explicit from_cupool(size_limit limit) : device_{device_memory_pool{backed_by(Source, limit)}} {}
  ~from_cupool() override {
    device_.pool().trim_to(0);
    if (pinned_) pinned_->pool().trim_to(0);
  }

  void* allocate(cudaStream_t stream, std::size_t bytes) override { return device_.allocate(stream, bytes); }
  void deallocate(cudaStream_t stream, void* block, std::size_t bytes) override {
    device_.deallocate(stream, block, bytes);
  }
  void* allocate_pinned(std::size_t bytes) override { return pinned_->allocate_sync(bytes); }
  void deallocate_pinned(cudaStream_t stream, void* block, std::size_t bytes) override {
    pinned_->deallocate(stream, block, bytes);
  }

  void* malloc(std::size_t bytes) override {
    void* block = nullptr;
    check(cupool::malloc(&block, bytes));
    return block;
  }
  void* malloc_host(std::size_t bytes) override {
    void* block = nullptr;
    check(cupool::malloc_host(&block, bytes));
    return block;
  }
  void free(void* block, std::size_t) override { check(cupool::free(block)); }
  void free_host(void* block, std::size_t) override { check(cupool::free_host(block)); }

  std::size_t peak_device_bytes() override { return device_.pool().statistics().peak_reserved_bytes; }
  std::size_t driver_calls() override { return device_.pool().statistics().driver_calls; }

 private:
  device_memory_resource device_{device_memory_pool{backed_by(Source)}};
  std::optional<pinned_memory_resource> pinned_;
};

/// Pools with the driver's default settings, but which never give memory back.
class from_malloc_async final : public provider {
 public:
  explicit from_malloc_async(needs wanted) : device_{make_pool(cudaMemLocationTypeDevice)} {
    if (wanted == needs::device_memory) return;
    pinned_ = make_pool(cudaMemLocationTypeHostNuma);
    const cudaMemAccessDesc access{{cudaMemLocationTypeDevice, 0}, cudaMemAccessFlagsProtReadWrite};
    check(cudaMemPoolSetAccess(pinned_, &access, 1));
    check(cudaStreamCreateWithFlags(&idle_, cudaStreamNonBlocking));
  }
  explicit from_malloc_async(size_limit limit) : device_{make_pool(cudaMemLocationTypeDevice, limit)} {}
  ~from_malloc_async() override {
    cudaMemPoolDestroy(device_);
    if (pinned_ == nullptr) return;
    cudaMemPoolDestroy(pinned_);
    cudaStreamDestroy(idle_);
  }

  void* allocate(cudaStream_t stream, std::size_t bytes) override { return take(device_, stream, bytes); }
  void deallocate(cudaStream_t stream, void* block, std::size_t) override {
    check(cudaFreeAsync(block, stream));
  }
  void* allocate_pinned(std::size_t bytes) override {
    void* const block = take(pinned_, idle_, bytes);
    check(cudaStreamSynchronize(idle_));
    return block;
  }
  void deallocate_pinned(cudaStream_t stream, void* block, std::size_t bytes) override {
    deallocate(stream, block, bytes);
  }

  std::size_t peak_device_bytes() override {
    std::uint64_t bytes = 0;
    check(cudaMemPoolGetAttribute(device_, cudaMemPoolAttrReservedMemHigh, &bytes));
    return bytes;
  }

 private:
  static cudaMemPool_t make_pool(cudaMemLocationType where, size_limit limit = {}) {
    cudaMemPoolProps properties{};  // NOLINT(bugprone-invalid-enum-default-initialization)
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = where;
    properties.maxSize = limit.bytes;
    cudaMemPool_t pool = nullptr;
    check(cudaMemPoolCreate(&pool, &properties));
    std::uint64_t never = UINT64_MAX;
    check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &never));
    return pool;
  }

  static void* take(cudaMemPool_t pool, cudaStream_t stream, std::size_t bytes) {
    void* block = nullptr;
    check_allocation(cudaMallocFromPoolAsync(&block, bytes, pool, stream));
    return block;
  }

  cudaMemPool_t device_;
  cudaMemPool_t pinned_ = nullptr;
  cudaStream_t idle_ = nullptr;  ///< So that a pinned allocation does not wait for the program's queue.
};

/// It keeps no count of its own, so this asks for the GPU's free memory whenever the live bytes set a record.
class from_malloc final : public provider {
 public:
  explicit from_malloc(needs) {}

  void* allocate(cudaStream_t, std::size_t bytes) override {
    void* block = nullptr;
    check_allocation(cudaMalloc(&block, bytes));
    const std::lock_guard<std::mutex> lock{mutex_};
    live_ += bytes;
    if (live_ > peak_live_) least_free_ = std::min(least_free_, free_bytes());
    peak_live_ = std::max(peak_live_, live_);
    return block;
  }
  void deallocate(cudaStream_t, void* block, std::size_t bytes) override { free(block, bytes); }
  void* allocate_pinned(std::size_t bytes) override {
    void* block = nullptr;
    check(cudaMallocHost(&block, bytes));
    return block;
  }
  void deallocate_pinned(cudaStream_t, void* block, std::size_t bytes) override { free_host(block, bytes); }

  void free(void* block, std::size_t bytes) override {
    check(cudaFree(block));
    const std::lock_guard<std::mutex> lock{mutex_};
    live_ -= bytes;
  }
  void free_host(void* block, std::size_t) override { check(cudaFreeHost(block)); }

  std::size_t peak_device_bytes() override { return free_at_first_ - least_free_; }

 private:
  static std::size_t free_bytes() {
    std::size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total));
    return free;
  }

  const std::size_t free_at_first_ = free_bytes();
  std::mutex mutex_;
  std::size_t least_free_ = free_at_first_;
  std::size_t live_ = 0;
  std::size_t peak_live_ = 0;
};

/// The time of a program whose allocations cost nothing: free lists for each stream and power of two, with no
/// lock and no call to the driver. It is safe only if one thread has each stream, and blocks stay on it.
class from_free_lists final : public provider {
 public:
  explicit from_free_lists(needs) { check(cudaMalloc(&slab_, slab_bytes)); }
  ~from_free_lists() override { cudaFree(slab_); }

  void* allocate(cudaStream_t stream, std::size_t bytes) override {
    std::vector<void*>& blocks = list_for(stream, bytes);
    if (blocks.empty()) return carve(std::size_t{1} << digits(bytes));
    void* const block = blocks.back();
    blocks.pop_back();
    return block;
  }
  void deallocate(cudaStream_t stream, void* block, std::size_t bytes) override {
    list_for(stream, bytes).push_back(block);
  }
  void* allocate_pinned(std::size_t) override { throw std::logic_error{"the floor has no pinned memory"}; }
  void deallocate_pinned(cudaStream_t, void*, std::size_t) override {}
  std::size_t peak_device_bytes() override { return 0; }

 private:
  struct alignas(64) lane {
    std::atomic<cudaStream_t> stream{nullptr};
    alignas(64) std::array<std::vector<void*>, 64> lists;
  };

  static constexpr std::size_t slab_bytes = std::size_t{10} << 30;

  static int digits(std::size_t bytes) { return 64 - __builtin_clzll(bytes | 255); }

  void* carve(std::size_t bytes) {
    const std::size_t end = carved_ += bytes;
    if (end > slab_bytes) throw std::bad_alloc{};
    return static_cast<char*>(slab_) + (end - bytes);
  }

  std::vector<void*>& list_for(cudaStream_t stream, std::size_t bytes) {
    for (lane& each : lanes_) {
      cudaStream_t owner = each.stream;
      if (owner == stream || (owner == nullptr && each.stream.compare_exchange_strong(owner, stream)))
        return each.lists[digits(bytes)];
    }
    throw std::logic_error{"the floor has too many streams"};
  }

  void* slab_ = nullptr;
  std::atomic<std::size_t> carved_{0};
  std::array<lane, 16> lanes_;
};

}  // namespace

std::vector<contender> all_contenders() {
  std::vector<contender> all{make_contender_with_limit<from_cupool<backing::driver_pool>>("driver_pool"),
                             make_contender_with_limit<from_cupool<backing::pages>>("pages"),
                             make_contender_with_limit<from_cupool<backing::plain>>("plain"),
                             make_contender_with_limit<from_malloc_async>("cudaMallocAsync"),
                             make_contender<from_malloc>("cudaMalloc"),
                             make_contender<from_free_lists>("floor")};
#ifdef CUPOOL_WITH_RMM
  for (const contender& added : rmm_contenders()) all.push_back(added);
#endif
  return all;
}

}  // namespace cupool::programs
