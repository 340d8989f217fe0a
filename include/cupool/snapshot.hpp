// A picture of a pool at one moment, and its printed forms.
#pragma once

#include <driver_types.h>

#include <cstddef>
#include <cupool/detail/base/abi.hpp>
#include <cupool/detail/base/compiler.hpp>
#include <iosfwd>
#include <string>
#include <vector>

CUPOOL_BEGIN_NAMESPACE

enum class block_state {
  live,
  free,
  pending,  ///< Freed, but held back for another stream, a graph or another process.
};

enum class segment_owner { stream, synchronous, graph, none };

struct block_info {
  void* address;
  std::size_t size;
  block_state state;
  cudaStream_t stream;  ///< Its segment's.
  /// Of a live block: the names of its scope's ancestors and of that scope, between slashes. Empty if it has
  /// none.
  std::string scope{};
  std::size_t host_bytes = 0;  ///< Of a live block: overflowed, or kept during a sleep.
};

/// One allocation from the driver pool, or one stretch of mapped pages.
struct segment_info {
  void* address;
  std::size_t size;
  segment_owner owner;
  cudaStream_t stream;  ///< The stream that it serves, or null. Only a label: the stream may be gone.
  std::vector<block_info> blocks;
};

struct pool_snapshot {
  std::vector<segment_info> segments;  ///< By address, as are their blocks.
  bool is_asleep = false;

  /// The blocks that are allocated and not freed, largest first.
  [[nodiscard]] CUPOOL_API std::vector<block_info> outstanding() const;

  /// The outstanding blocks by scope and size, largest totals first, in at most 24 lines. Empty if there is
  /// none.
  [[nodiscard]] CUPOOL_API std::string leak_report() const;

  /// The totals, then a line for each owner, and for the scopes with the most live bytes.
  [[nodiscard]] CUPOOL_API std::string summary() const;
};

/// Writes the summary.
CUPOOL_API std::ostream& operator<<(std::ostream& out, const pool_snapshot& snapshot);

CUPOOL_END_NAMESPACE
