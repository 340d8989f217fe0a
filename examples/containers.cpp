// The standard library: std::vector and std::pmr::vector in pinned memory. Needs no CUDA compiler.

#include <algorithm>
#include <cstdio>
#include <memory_resource>
#include <vector>

#include <cupool/cupool.hpp>

#include "common.hpp"

int main() {
  return example::run([] {
    const std::vector<int, cupool::host_allocator<int>> sent{1, 2, 3, 4};
    cupool::pmr_resource pinned{cupool::pinned_memory_resource{}};
    std::pmr::vector<int> received(sent.size(), &pinned);

    const example::stream stream;
    cupool::unique_buffer<int> on_gpu{stream.get(), cupool::device_memory_resource{}, sent.size()};
    const std::size_t bytes = on_gpu.size_bytes();
    example::check(cudaMemcpyAsync(on_gpu.data(), sent.data(), bytes, cudaMemcpyDefault, stream.get()));
    example::check(cudaMemcpyAsync(received.data(), on_gpu.data(), bytes, cudaMemcpyDefault, stream.get()));

    // Standard containers know no stream, so their copies must end before they do.
    stream.synchronize();
    std::printf("%zu values went to the GPU and back\n", received.size());
    return std::equal(sent.begin(), sent.end(), received.begin());
  });
}
