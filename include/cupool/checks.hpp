// What a pool with checks reports, and where to.
#pragma once

#include <driver_types.h>

#include <cstddef>
#include <cupool/detail/base/process.hpp>
#include <string>
#include <vector>

CUPOOL_BEGIN_NAMESPACE

enum class fault_kind {
  write_before_start,
  write_past_end,
  write_after_free,
  leak,  ///< Of all the blocks that one stack has allocated in one scope.
};

/// A bug in the program's use of a block.
struct memory_fault {
  fault_kind kind = fault_kind::leak;
  void* pointer = nullptr;  ///< For a leak, the oldest block.
  std::size_t bytes = 0;    ///< As requested. For a leak, of all its blocks.
  std::size_t blocks = 1;
  std::ptrdiff_t offset = 0;  ///< Of the first bad byte, from `pointer`.
  std::string scope;          ///< As in a snapshot.
  /// Of the allocation and of the free. Null for a synchronous call.
  cudaStream_t stream = nullptr, free_stream = nullptr;
  /// One line for each frame, the innermost first, and Python's before the native ones. The second is empty
  /// if the block is live.
  std::vector<std::string> allocation_stack, free_stack;

  /// All of the above, as the default handler prints it.
  [[nodiscard]] CUPOOL_API std::string report() const;
};

/// Must not throw. It runs inside a later call to the pool, on any thread. For a leak at exit, it runs after
/// the destructors of globals.
using memory_fault_handler = void (*)(const memory_fault&);

/// Replaces the handler of every pool and returns the previous one. Null is the default, which prints the
/// first fault of each kind for each allocating stack.
inline memory_fault_handler set_memory_fault_handler(memory_fault_handler handler) noexcept {
  return detail::process().memory_fault_handler.exchange(handler);
}

CUPOOL_END_NAMESPACE
