// Graphs that share their scratch memory.
#pragma once

#include <cupool/detail/hit/null_stream.hpp>
#include <cupool/pools.hpp>
#include <memory>

CUPOOL_BEGIN_NAMESPACE

namespace detail {
class scratch_group;
}  // namespace detail

/// For graphs that never run at the same time, in whatever order. They share the memory of the large blocks
/// that their captures allocate from the pool and free again. A block that outlives its capture shares
/// nothing.
///
/// Shared memory is on pages of 2 MiB whatever the pool's backing, so capturing is slower, and it has their
/// limits. It counts as cached and towards `max_pool_size`, and does not appear in snapshots.
///
/// Copies refer to the same group, and keep the pool alive. The graphs do not need it once they have joined.
class graph_group {
 public:
  CUPOOL_API explicit graph_group(const memory_pool_base& pool);
  // There are no moves, so that no group is ever empty.
  graph_group(const graph_group&) = default;
  graph_group& operator=(const graph_group&) = default;
  ~graph_group() = default;

  /// Call it while `stream` captures, before that capture's first allocation from the pool. Otherwise it
  /// throws `std::invalid_argument`. It covers every stream of the capture.
  void join(cuda::stream_ref stream, detail::null_stream meaning = detail::null_stream_here) const {
    join_on(meaning.resolve(stream.get()));
  }

  /// False for a pool that cannot have pages: one that is not of device memory, or is plain, uncached,
  /// shareable or from `from_native_handle`. Each graph then keeps its own memory, as it does with no group.
  [[nodiscard]] bool shares_memory() const noexcept { return shared_ != nullptr; }

 private:
  CUPOOL_API void join_on(CUstream stream) const;

  detail::pool_ref pool_;
  std::shared_ptr<detail::scratch_group> shared_;
};

CUPOOL_END_NAMESPACE
