#pragma once

#include <cstddef>

/// One library's view of the default device pool.
struct library {
  void* (*allocate)(std::size_t bytes);
  void (*deallocate)(void* block, std::size_t bytes);
  std::size_t (*live_bytes)();
};

/// Whether a block from `first` is seen and can be freed by `second`.
inline bool share_a_pool(const library& first, const library& second) {
  void* const block = first.allocate(1024);
  const bool seen = second.live_bytes() == 1024;
  second.deallocate(block, 1024);
  return seen && first.live_bytes() == 0;
}
