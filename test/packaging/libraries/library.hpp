#pragma once

#include <driver_types.h>

#include <cstddef>

/// One library's view of cupool. A `resource` is a `device_memory_resource` that was made elsewhere.
struct library {
  // On the default device pool.
  void* (*allocate)(std::size_t bytes);
  void (*deallocate)(void* block, std::size_t bytes);
  std::size_t (*live_bytes)();

  void* (*allocate_through)(const void* resource, cudaStream_t stream, std::size_t bytes);
  void (*deallocate_through)(const void* resource, cudaStream_t stream, void* block);
  /// Trims first.
  std::size_t (*bytes_held_by)(const void* resource);
  std::size_t (*segments_of)(const void* resource);
  /// Gives the size of a buffer, which has a copy of the resource.
  std::size_t (*try_a_buffer)(const void* resource, cudaStream_t stream, std::size_t bytes);
  void (*make_default)(const void* pinned_pool);
};

/// Whether a block from `first` is seen and can be freed by `second`.
inline bool share_a_pool(const library& first, const library& second) {
  void* const block = first.allocate(1024);
  const bool seen = second.live_bytes() == 1024;
  (seen ? second : first).deallocate(block, 1024);
  return seen && first.live_bytes() == 0;
}
