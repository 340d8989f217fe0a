// As with CCCL's pools: take over a driver pool, open it to peers, and allocate straight from it.

#include <cstdio>
#include <vector>

#include <cupool/cupool.hpp>

#include "common.hpp"

int main() {
  return example::run([] {
    cudaMemPoolProps wanted{};
    wanted.allocType = cudaMemAllocationTypePinned;
    wanted.location = {cudaMemLocationTypeDevice, 0};
    cudaMemPool_t native = nullptr;
    example::check(cudaMemPoolCreate(&native, &wanted));
    const auto pool = cupool::device_memory_pool::from_native_handle(native);
    pool.set_attribute(cupool::attributes::release_threshold,
                       SIZE_MAX);  // The driver's default keeps nothing.

    int count = 0;
    example::check(cudaGetDeviceCount(&count));
    std::vector<int> peers;
    for (int device = 1, possible = 0; device < count; ++device) {
      example::check(cudaDeviceCanAccessPeer(&possible, device, 0));
      if (possible != 0) peers.push_back(device);
    }
    pool.enable_access_from(peers, cupool::peer_access::read_only);

    const example::stream stream;
    void* const block = pool.allocate(stream.get(), 4096);
    const bool owned = pool.owns(block);
    pool.deallocate(stream.get(), block, 4096);
    std::printf("%zu peers can read the pool\n", peers.size());
    return owned;
  });
}
