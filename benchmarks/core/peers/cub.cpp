// CUB's caching allocator: bins of powers of two, and no limit on what it caches.
#include <cub/util_allocator.cuh>

#include "../contender.hpp"

namespace {

using namespace cupool::bench;

struct cub_calls : basic_calls {
  static constexpr bool can_cross = false;  // A block belongs to the stream that allocated it.
  cub::CachingDeviceAllocator cache = cub::CachingDeviceAllocator(2U, 8U);

  void* allocate(cudaStream_t stream, std::size_t bytes) {
    void* block = nullptr;
    check(cache.DeviceAllocate(0, &block, bytes, stream));
    return block;
  }
  void deallocate(cudaStream_t, void* block, std::size_t) { check(cache.DeviceFree(0, block)); }
  std::size_t peak_reserved_bytes() { return cache.cached_bytes[0].free + cache.cached_bytes[0].live; }
};

}  // namespace

void add_peers(std::vector<contender>& all) { all.push_back(make_contender<cub_calls>("CUB")); }
