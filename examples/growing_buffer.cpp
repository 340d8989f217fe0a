// A buffer that doubles up to 1 GiB. On pages it needs no second copy of itself.

#include <cstdio>

#include <cupool/cupool.hpp>

#include "common.hpp"

int main() {
  return example::run([] {
    cupool::memory_pool_properties properties;
    properties.backing = cupool::backing::pages;
    const cupool::device_memory_pool pool{properties};
    const example::stream stream;

    cupool::unique_buffer<char> log{stream.get(), pool, 1};
    example::check(cudaMemsetAsync(log.data(), 'x', 1, stream.get()));
    while (log.size() < 1 << 30) log.resize(2 * log.size());

    char first = 0;
    example::check(cudaMemcpyAsync(&first, log.data(), 1, cudaMemcpyDefault, stream.get()));
    stream.synchronize();
    std::printf("%zu MiB reserved at the peak\n", pool.statistics().peak_reserved_bytes >> 20);
    return first == 'x';
  });
}
