// One graph for each batch size, all in the scratch memory of the largest.

#include <cstdio>
#include <vector>

#include <cupool/cupool.hpp>

#include "common.hpp"

int main() {
  return example::run([] {
    const cupool::device_memory_pool pool;
    const cupool::graph_group group{pool};
    const example::stream stream;
    constexpr int batches = 32;
    cupool::unique_buffer<char> results{stream.get(), cupool::pinned_memory_resource{}, batches};

    std::vector<cudaGraphExec_t> graphs(batches);
    for (int i = 0; i < batches; ++i) {
      example::check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal));
      group.join(stream.get());
      {
        cupool::unique_buffer<char> scratch{stream.get(), pool, std::size_t{8 << 20} * (i + 1)};
        example::check(cudaMemsetAsync(scratch.data(), i, scratch.size(), stream.get()));
        example::check(
            cudaMemcpyAsync(results.data() + i, scratch.end() - 1, 1, cudaMemcpyDefault, stream.get()));
      }
      cudaGraph_t graph = nullptr;
      example::check(cudaStreamEndCapture(stream.get(), &graph));
      example::check(cudaGraphInstantiate(&graphs[i], graph));
      example::check(cudaGraphDestroy(graph));
    }
    std::printf("%d graphs take %zu MiB\n", batches, pool.statistics().reserved_bytes >> 20);

    // One stream runs them one at a time, as a group requires.
    for (cudaGraphExec_t graph : graphs) example::check(cudaGraphLaunch(graph, stream.get()));
    stream.synchronize();
    for (cudaGraphExec_t graph : graphs) example::check(cudaGraphExecDestroy(graph));
    return results.data()[1] == 1 && results.data()[batches - 1] == batches - 1;
  });
}
