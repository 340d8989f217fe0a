// Sleeps and wakes of 16 GiB, beside `cudaMallocHost` and bare copies in the same run. Times are in
// milliseconds.
#include <chrono>
#include <cupool/cupool.hpp>
#include <vector>

#include "common.hpp"

namespace cupool::bench {
namespace {

constexpr std::size_t total = std::size_t{16} << 30;

template <class Step>
double milliseconds_of(Step step) {
  const auto start = std::chrono::steady_clock::now();
  step();
  return std::chrono::duration<double, std::milli>{std::chrono::steady_clock::now() - start}.count();
}

void copy_plainly(benchmark::State& state) {
  void *device = nullptr, *host = nullptr;
  check(cudaMalloc(&device, total));
  const auto copy = [](void* to, void* from) {
    return milliseconds_of([&] { check(cudaMemcpy(to, from, total, cudaMemcpyDefault)); });
  };
  state.counters["0 cudaMallocHost"] = milliseconds_of([&] { check(cudaMallocHost(&host, total)); });
  state.counters["1 copy down"] = copy(host, device);
  state.counters["2 copy up"] = copy(device, host);
  state.counters["3 cudaFreeHost"] = milliseconds_of([&] { check(cudaFreeHost(host)); });
  check(cudaFree(device));
}

/// In blocks of the size of a model's layers.
void sleep_and_wake(benchmark::State& state) {
  memory_pool_properties properties;
  properties.backing = backing::pages;
  const device_memory_pool pool{properties};
  const own_stream stream;
  std::vector<unique_buffer<char>> layers;
  for (const auto each = static_cast<std::size_t>(state.range(0)) << 20; layers.size() * each < total;)
    check(cudaMemsetAsync(layers.emplace_back(stream.handle, pool, each).data(), 1, each, stream.handle));
  check(cudaStreamSynchronize(stream.handle));
  const auto round = [&](const char* sleep, contents what, const char* wake, backups afterwards) {
    state.counters[sleep] = milliseconds_of([&] { pool.sleep(what); });
    state.counters[wake] = milliseconds_of([&] { pool.wake(afterwards); });
  };
  round("0 first sleep", contents::keep, "1 wake", backups::release);
  round("2 sleep", contents::keep, "3 wake and pin", backups::keep);
  round("4 sleep, pinned", contents::keep, "5 wake, pinned", backups::keep);
  state.counters["6 unpin"] = milliseconds_of([&] { pool.wake(); });
  round("7 discard", contents::discard, "8 wake, empty", backups::release);
}

template <void (*Run)(benchmark::State&)>
auto* add_once(const char* name) {
  const auto body = [](benchmark::State& state) {
    for ([[maybe_unused]] auto once : state) Run(state);
  };
  return benchmark::RegisterBenchmark(name, body)->Iterations(1)->Unit(benchmark::kMillisecond);
}

}  // namespace

void add_sleep_benchmarks() {
  add_once<copy_plainly>("sleep/plainly");
  add_once<sleep_and_wake>("sleep/pool")->ArgName("block_MiB")->Arg(128)->Arg(16);
}

}  // namespace cupool::bench
