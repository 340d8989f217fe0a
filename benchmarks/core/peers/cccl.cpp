// CCCL's own pool, whose release threshold is at its maximum by default.
#if __has_include(<cuda/memory_pool>)
#include <cuda/memory_pool>

#include "../contender.hpp"

namespace {

using namespace cupool::bench;

struct cccl_calls : basic_calls {
  cuda::device_memory_pool pool{cuda::device_ref{0}};

  void* allocate(cudaStream_t stream, std::size_t bytes) { return pool.allocate(stream, bytes); }
  void deallocate(cudaStream_t stream, void* block, std::size_t bytes) {
    pool.deallocate(stream, block, bytes);
  }
  std::size_t peak_reserved_bytes() {
    return pool.attribute(cuda::memory_pool_attributes::reserved_mem_high);
  }
};

}  // namespace

void add_peers(std::vector<contender>& all) { all.push_back(make_contender<cccl_calls>("CCCL")); }
#endif
