// A loop written for cudaMalloc and cudaFree, with only the names changed.

#include <cstdio>

#include <cupool/cupool.hpp>

#include "common.hpp"

int main() {
  return example::run([] {
    const example::stream stream;
    int sum = 0;
    for (int i = 0; i < 100; ++i) {
      char *on_gpu = nullptr, *on_host = nullptr;
      example::check(cupool::malloc(&on_gpu, 1 << 20));
      example::check(cupool::malloc_host(&on_host, 1 << 20));
      example::check(cudaMemsetAsync(on_gpu, i, 1 << 20, stream.get()));
      example::check(cudaMemcpyAsync(on_host, on_gpu, 1 << 20, cudaMemcpyDefault, stream.get()));
      example::check(cupool::free(on_gpu));  // Waits for the copy, as cudaFree does.
      sum += on_host[(1 << 20) - 1];
      example::check(cupool::free_host(on_host));
    }
    std::printf("the sum is %d\n", sum);
    return sum == 4950;
  });
}
