// A limit for all that uses the default pool, on any thread, and what it then took.

#include <cstdio>
#include <thread>
#include <vector>

#include <cupool/cupool.hpp>

#include "common.hpp"

int main() {
  return example::run([] {
    cupool::memory_pool_properties properties;
    properties.max_pool_size = 256 << 20;
    const cupool::device_memory_pool limited{properties};
    cupool::set_default_pool(limited);

    std::vector<std::thread> workers(4);
    for (std::thread& worker : workers) {
      worker = std::thread{[] {
        const example::stream stream;
        for (int i = 0; i < 1000; ++i) {
          cupool::unique_buffer<float> scratch{stream.get(), 1024};
          example::check(cudaMemsetAsync(scratch.data(), 0, scratch.size_bytes(), stream.get()));
        }
        stream.synchronize();
      }};
    }
    for (std::thread& worker : workers) worker.join();

    const cupool::pool_statistics totals = limited.statistics();
    std::printf("%zu bytes were live at once\n", totals.peak_live_bytes);
    return totals.allocations == 4000 && totals.live_bytes == 0;
  });
}
