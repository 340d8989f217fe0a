// cupool through its public resources on each backing, the driver's allocators, and the floor.
#include <cupool/cupool.hpp>
#include <src/driver/load.hpp>

#include "contender.hpp"

namespace cupool::bench {
namespace {

memory_pool_properties backed_by(backing source) {
  memory_pool_properties properties;
  properties.backing = source;
  return properties;
}

template <class Pool, class Resource, backing Source = backing::driver_pool>
struct cupool_calls : basic_calls {
  Resource resource{Pool{backed_by(Source)}};

  ~cupool_calls() { resource.pool().trim_to(0); }
  CUPOOL_INLINE void* allocate(cudaStream_t stream, std::size_t bytes) {
    return resource.allocate(stream, bytes);
  }
  CUPOOL_INLINE void deallocate(cudaStream_t stream, void* block, std::size_t bytes) {
    resource.deallocate(stream, block, bytes);
  }
  std::size_t peak_reserved_bytes() { return resource.pool().statistics().peak_reserved_bytes; }
};

struct cupool_sync_calls : cupool_calls<pinned_memory_pool, pinned_memory_resource> {
  void* allocate(cudaStream_t, std::size_t bytes) { return resource.allocate_sync(bytes); }
  void deallocate(cudaStream_t, void* block, std::size_t bytes) { resource.deallocate_sync(block, bytes); }
};

/// The device's default pool, with its release threshold raised.
struct malloc_async_calls : basic_calls {
  cudaMemPool_t pool = nullptr;

  malloc_async_calls() {
    check(cudaDeviceGetDefaultMemPool(&pool, 0));
    std::uint64_t value = UINT64_MAX;
    check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &value));
    value = 0;
    check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReservedMemHigh, &value));
  }
  ~malloc_async_calls() { cudaMemPoolTrimTo(pool, 0); }

  static void* allocate(cudaStream_t stream, std::size_t bytes) {
    void* block = nullptr;
    check(cudaMallocAsync(&block, bytes, stream));
    return block;
  }
  static void deallocate(cudaStream_t stream, void* block, std::size_t) {
    check(cudaFreeAsync(block, stream));
  }

  [[nodiscard]] std::size_t peak_reserved_bytes() const {
    std::uint64_t value = 0;
    check(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReservedMemHigh, &value));
    return value;
  }
};

/// A driver pool in the same place as cupool's, which only creates it.
template <class Pool>
struct driver_pool_calls : basic_calls {
  Pool owner;

  driver_pool_calls() { owner.set_attribute(attributes::reuse_allow_internal_dependencies, true); }

  void* allocate(cudaStream_t stream, std::size_t bytes) {
    void* block = nullptr;
    check(cudaMallocFromPoolAsync(&block, bytes, owner.get(), stream));
    return block;
  }
  static void deallocate(cudaStream_t stream, void* block, std::size_t) {
    check(cudaFreeAsync(block, stream));
  }
};

struct driver_pool_sync_calls : driver_pool_calls<pinned_memory_pool> {
  void* allocate(cudaStream_t stream, std::size_t bytes) {
    void* const block = driver_pool_calls::allocate(stream, bytes);
    check(cudaStreamSynchronize(stream));
    return block;
  }
};

struct malloc_host_calls : basic_calls {
  static void* allocate(cudaStream_t, std::size_t bytes) {
    void* block = nullptr;
    check(cudaMallocHost(&block, bytes));
    return block;
  }
  static void deallocate(cudaStream_t, void* block, std::size_t) { check(cudaFreeHost(block)); }
};

/// No allocator: only the driver calls that a safe hit cannot avoid.
struct floor_calls : basic_calls {
  floor_calls() { detail::load_driver(); }

  static void* allocate(cudaStream_t stream, std::size_t) {
    unsigned long long id = 0;
    if (detail::surely_not_capturing(stream)) detail::driver().stream_id(stream, &id);
    return nullptr;
  }
  static void deallocate(cudaStream_t stream, void*, std::size_t bytes) { allocate(stream, bytes); }
};

}  // namespace

std::vector<contender> built_in_contenders() {
  std::vector<contender> all{
      make_contender<cupool_calls<device_memory_pool, device_memory_resource>>("driver_pool"),
      make_contender<cupool_calls<device_memory_pool, device_memory_resource, backing::pages>>("pages"),
      make_contender<cupool_calls<device_memory_pool, device_memory_resource, backing::plain>>("plain"),
      make_contender<malloc_async_calls>("cudaMallocAsync"),
      make_contender<floor_calls>("floor"),
      make_contender<cupool_calls<pinned_memory_pool, pinned_memory_resource>>("driver_pool", memory::pinned),
      make_contender<driver_pool_calls<pinned_memory_pool>>("cudaMallocAsync", memory::pinned),
      make_contender<floor_calls>("floor", memory::pinned),
      make_contender<cupool_sync_calls>("driver_pool", memory::pinned_sync),
      make_contender<driver_pool_sync_calls>("cudaMallocAsync", memory::pinned_sync),
      make_contender<malloc_host_calls>("cudaMallocHost", memory::pinned_sync)};
  if (managed_memory_pool::is_supported()) {
    all.push_back(make_contender<cupool_calls<managed_memory_pool, managed_memory_resource>>(
        "driver_pool", memory::managed));
    all.push_back(make_contender<driver_pool_calls<managed_memory_pool>>("cudaMallocAsync", memory::managed));
    all.push_back(make_contender<floor_calls>("floor", memory::managed));
  }
  return all;
}

}  // namespace cupool::bench
