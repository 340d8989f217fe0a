// RMM's pool and arena resources over cudaMalloc. Both start with half the free memory, as RMM advises for
// speed, so their footprint says nothing about a workload.
#if __has_include(<rmm/mr/pool_memory_resource.hpp>)
#include <rmm/cuda_device.hpp>
#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include "../contender.hpp"

namespace {

using namespace cupool::bench;

template <class Resource>
struct rmm_calls : basic_calls {
  Resource resource{rmm::mr::cuda_memory_resource{}, rmm::percent_of_free_device_memory(50)};

  void* allocate(cudaStream_t stream, std::size_t bytes) { return resource.allocate(stream, bytes, 256); }
  void deallocate(cudaStream_t stream, void* block, std::size_t bytes) {
    resource.deallocate(stream, block, bytes, 256);
  }
};

}  // namespace

void add_peers(std::vector<contender>& all) {
  all.push_back(make_contender<rmm_calls<rmm::mr::pool_memory_resource>>("RMM pool"));
  all.push_back(make_contender<rmm_calls<rmm::mr::arena_memory_resource>>("RMM arena"));
}
#endif
