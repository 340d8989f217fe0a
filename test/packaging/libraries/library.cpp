// Built several times with different settings, as unrelated libraries that all use cupool.

#include <cupool/cupool.hpp>

#include "library.hpp"

namespace {

const cupool::device_memory_resource& handed(const void* resource) {
  return *static_cast<const cupool::device_memory_resource*>(resource);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) const library* LIBRARY_NAME() {
  static const library entry_points{
      [](std::size_t bytes) { return cupool::device_memory_resource{}.allocate_sync(bytes); },
      [](void* block, std::size_t bytes) { cupool::device_memory_resource{}.deallocate_sync(block, bytes); },
      [] { return cupool::default_device_pool().statistics().live_bytes; },

      [](const void* resource, cudaStream_t stream, std::size_t bytes) {
        return handed(resource).allocate(stream, bytes);
      },
      [](const void* resource, cudaStream_t stream, void* block) {
        handed(resource).deallocate(stream, block, 0);
      },
      [](const void* resource) {
        handed(resource).pool().trim_to(0);
        const cupool::pool_statistics now = handed(resource).pool().statistics();
        return now.live_bytes + now.cached_bytes;
      },
      [](const void* resource) { return handed(resource).pool().snapshot().segments.size(); },
      [](const void* resource, cudaStream_t stream, std::size_t bytes) {
        return cupool::unique_buffer<char>{stream, handed(resource), bytes}.size();
      },
      [](const void* pool) {
        cupool::set_default_pool(*static_cast<const cupool::pinned_memory_pool*>(pool), 0);
      },
  };
  return &entry_points;
}
