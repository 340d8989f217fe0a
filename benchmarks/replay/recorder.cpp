// What recording adds to an allocation and a free of 4 KiB. Needs a GPU.
#include <benchmark/benchmark.h>
#include <cuda_runtime_api.h>
#include <unistd.h>

#include <cupool/resources.hpp>
#include <cupool/trace.hpp>
#include <filesystem>

namespace {

void pair(benchmark::State& state, bool tracing) try {
  const cupool::device_memory_resource resource;
  cudaStream_t stream = nullptr;
  if (cudaStreamCreate(&stream) != cudaSuccess) return state.SkipWithError("cannot create a stream");
  const std::string name = "cupool-" + std::to_string(::getpid()) + ".csv";
  if (tracing) cupool::start_trace(std::filesystem::temp_directory_path() / name);
  for ([[maybe_unused]] auto _ : state) resource.deallocate(stream, resource.allocate(stream, 4096), 4096);
  for (const std::string& file : cupool::stop_trace()) std::filesystem::remove(file);
  cudaStreamDestroy(stream);
} catch (const cupool::cuda_error& error) {
  state.SkipWithError(error.what());
}

}  // namespace

BENCHMARK_CAPTURE(pair, never_traced, false);
BENCHMARK_CAPTURE(pair, tracing, true);
BENCHMARK_CAPTURE(pair, after_tracing, false);

BENCHMARK_MAIN();
