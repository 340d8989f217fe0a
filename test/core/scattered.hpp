// A pool on pages whose free memory lies in pieces, so that a large request has to move pages.
#pragma once

#include <core/fixture.hpp>
#include <vector>

namespace cupool::test {

class scattered_pool {
 public:
  static constexpr std::size_t piece = 8 * MiB, pieces = 6;
  /// Of the free pieces together, and of the live ones.
  static constexpr std::size_t all_gaps = piece * pieces;

  const subject pool;
  std::vector<void*> kept, gaps;

  explicit scattered_pool(CUstream stream, const memory_pool_properties& properties = {})
      : pool{cached_pool_on(backing::pages, properties)}, stream_{stream} {
    for (std::size_t i = 0; i < pieces; ++i) {
      gaps.push_back(pool.allocate(stream, piece));
      kept.push_back(pool.allocate(stream, piece));
    }
  }

  void open_gaps() const {
    for (void* block : gaps) pool.free(stream_, block);
  }

  void free_the_rest() const {
    for (void* block : kept) pool.free(stream_, block);
  }

  [[nodiscard]] std::size_t reserved() const { return pool.statistics().reserved_bytes; }

 private:
  CUstream stream_;
};

}  // namespace cupool::test
