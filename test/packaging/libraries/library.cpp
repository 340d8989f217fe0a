// Built twice with hidden visibility, as two unrelated libraries that both use the default resource.

#include <cupool/resources.hpp>

#include "library.hpp"

extern "C" __attribute__((visibility("default"))) const library* LIBRARY_NAME() {
  static const library entry_points{
      [](std::size_t bytes) { return cupool::device_memory_resource{}.allocate_sync(bytes); },
      [](void* block, std::size_t bytes) { cupool::device_memory_resource{}.deallocate_sync(block, bytes); },
      [] { return cupool::default_device_pool().statistics().live_bytes; },
  };
  return &entry_points;
}
