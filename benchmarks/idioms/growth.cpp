// Cold runs on a new pool each: a buffer that doubles, a graph for each batch size, and pinning.
#include <chrono>
#include <cupool/cupool.hpp>
#include <string>
#include <vector>

#include "common.hpp"

namespace cupool::bench {
namespace {

constexpr std::size_t MiB = 1 << 20;

/// Times `run`, up to the end of its work. What that returns lives until the pool's figures have been read.
template <class Pool, class Run>
void add(const std::string& name, backing source, Run run) {
  const auto body = [source, run](benchmark::State& state) {
    for ([[maybe_unused]] auto once : state) {
      memory_pool_properties properties;
      properties.backing = source;
      const Pool pool{properties};
      const own_stream stream;
      {
        const auto start = std::chrono::steady_clock::now();
        const auto kept = run(pool, stream.handle);
        check(cudaStreamSynchronize(stream.handle));
        state.SetIterationTime(
            std::chrono::duration<double>{std::chrono::steady_clock::now() - start}.count());
        const pool_statistics now = pool.statistics();
        state.counters["MiB"] = static_cast<double>(now.reserved_bytes) / MiB;
        state.counters["peak_MiB"] = static_cast<double>(now.peak_reserved_bytes) / MiB;
      }
      pool.trim_to(0);
    }
  };
  benchmark::RegisterBenchmark((name + "/" + detail::name_of(source)).c_str(), body)
      ->UseManualTime()
      ->Iterations(1)
      ->Unit(benchmark::kMillisecond);
}

using buffers = std::vector<unique_buffer<char>>;

/// With `neighbour` bytes allocated after each step, which stand in its way.
auto doubling(std::size_t neighbour) {
  return [neighbour](const device_memory_pool& pool, cudaStream_t stream) {
    buffers all;
    all.emplace_back(stream, pool, MiB);
    while (all[0].size() < 4096 * MiB) {
      all[0].resize(2 * all[0].size());
      all.emplace_back(stream, pool, neighbour);
    }
    return all;
  };
}

enum class grouping { none, one_group };

auto batches(grouping how) {
  return [how](const device_memory_pool& pool, cudaStream_t stream) {
    const graph_group group{pool};
    std::vector<std::shared_ptr<CUgraph_st>> graphs;
    for (std::size_t batch = 1; batch <= 32; ++batch) {
      check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
      if (how == grouping::one_group) group.join(stream);
      check(cudaMemsetAsync(unique_buffer<char>{stream, pool, batch * 8 * MiB}.data(), 0, batch * 8 * MiB,
                            stream));
      cudaGraph_t graph = nullptr;
      check(cudaStreamEndCapture(stream, &graph));
      graphs.emplace_back(graph, cudaGraphDestroy);
    }
    return graphs;
  };
}

auto pinning(std::size_t each) {
  return [each](const pinned_memory_pool& pool, cudaStream_t stream) {
    buffers all;
    while (all.size() * each < 1024 * MiB) all.emplace_back(stream, pool, each);
    return all;
  };
}

}  // namespace

void add_growth_benchmarks() {
  for (const backing source : {backing::driver_pool, backing::pages}) {
    add<device_memory_pool>("doubling to 4 GiB", source, doubling(0));
    add<device_memory_pool>("doubling among other blocks", source, doubling(3 * MiB));
    add<device_memory_pool>("32 graphs", source, batches(grouping::none));
    add<device_memory_pool>("32 graphs in a group", source, batches(grouping::one_group));
  }
  for (const backing source : {backing::driver_pool, backing::plain}) {
    for (const std::size_t each : {1024, 64, 4})
      add<pinned_memory_pool>("pinning 1 GiB in blocks of " + std::to_string(each) + " MiB", source,
                              pinning(each * MiB));
  }
}

}  // namespace cupool::bench
