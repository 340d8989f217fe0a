// A request that fills a limit, beside an idle stream's scratch memory and a long kernel that never used the
// pool.
#include <chrono>
#include <cuda/std/chrono>
#include <cupool/cupool.hpp>
#include <string>

#include "common.hpp"

namespace cupool::bench {
namespace {

constexpr std::size_t MiB = 1 << 20, limit = 1024 * MiB;

__global__ void spin(int milliseconds) {
  using clock = cuda::std::chrono::system_clock;
  for (const auto end = clock::now() + cuda::std::chrono::milliseconds{milliseconds}; clock::now() < end;) {
  }
}

void time_request(benchmark::State& state, const device_memory_resource& resource) {
  const own_stream stream, idle, unrelated;
  const unique_buffer<char> live{stream.handle, resource, 600 * MiB};
  for (int i = 0; i < 100; ++i) const unique_buffer<char> scratch{idle.handle, resource, 4 * MiB};
  check(cudaDeviceSynchronize());
  spin<<<1, 1, 0, unrelated.handle>>>(300);
  const auto start = std::chrono::steady_clock::now();
  const unique_buffer<char> last{stream.handle, resource, 422 * MiB};
  state.SetIterationTime(std::chrono::duration<double>{std::chrono::steady_clock::now() - start}.count());
  check(cudaDeviceSynchronize());
}

void on_cupool(benchmark::State& state, backing source) {
  memory_pool_properties properties;
  properties.max_pool_size = limit;
  properties.backing = source;
  for ([[maybe_unused]] auto once : state) {
    const device_memory_pool pool{properties};
    time_request(state, pool);
    pool.trim_to(0);
  }
}

/// A wrapped pool gets each call as it is.
void on_the_drivers_pool(benchmark::State& state) {
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.maxSize = limit;
  std::uint64_t keep_all = UINT64_MAX;
  for ([[maybe_unused]] auto once : state) {
    cudaMemPool_t native = nullptr;
    check(cudaMemPoolCreate(&native, &properties));
    check(cudaMemPoolSetAttribute(native, cudaMemPoolAttrReleaseThreshold, &keep_all));
    time_request(state, device_memory_resource{native});
    check(cudaDeviceSynchronize());
    check(cudaMemPoolDestroy(native));
  }
}

}  // namespace

void add_limit_benchmarks() {
  const auto add = [](const std::string& name, auto... run) {
    benchmark::RegisterBenchmark(("near the limit/" + name).c_str(), run...)
        ->UseManualTime()
        ->Iterations(1)
        ->Unit(benchmark::kMillisecond);
  };
  for (const backing source : {backing::driver_pool, backing::pages, backing::plain})
    add(detail::name_of(source), on_cupool, source);
  add("cudaMallocAsync", on_the_drivers_pool);
}

}  // namespace cupool::bench
