// What programs write around an allocation, beside the bare calls, on one thread and on each of eight.
// Takes Google Benchmark's flags. `ns` is the time that a thread needs for one block of 4 KiB.
#include <chrono>
#include <cstdio>
#include <cupool/cupool.hpp>
#include <cupool/runtime.hpp>
#include <cupool/thrust.hpp>
#include <optional>
#include <random>
#include <vector>

#include "common.hpp"

namespace cupool::bench {
namespace {

constexpr std::size_t bytes = 4096;

/// As in the other benchmarks, each run gets a new pool.
template <backing Source>
void renew_default_pool(const benchmark::State& /*state*/) {
  memory_pool_properties properties;
  properties.backing = Source;
  set_default_pool(device_memory_pool{properties});
}

/// Of a thread: on the pool that all threads share.
device_memory_resource no_scope() { return {}; }

/// `once` gets the thread's resource, and its own stream.
template <class Once>
void add(const char* name, Once once,
         void (*setup)(const benchmark::State&) = renew_default_pool<backing::automatic>,
         device_memory_resource (*resource_of_thread)() = no_scope) {
  const auto body = [once, resource_of_thread](benchmark::State& state) {
    const device_memory_resource shared = resource_of_thread();
    const own_stream stream;
    for (int i = 0; i < 1000; ++i) once(shared, stream.handle);
    const auto first = state.begin(), last = state.end();  // Waits for the other threads.
    const auto start = std::chrono::steady_clock::now();
    for (auto step = first; step != last; ++step) once(shared, stream.handle);
    const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
    state.counters["ns"] = {time.count() / static_cast<double>(state.iterations()),
                            benchmark::Counter::kAvgThreads};
  };
  benchmark::RegisterBenchmark(name, body)
      ->Setup(setup)
      ->Threads(1)
      ->Threads(8)
      ->MinTime(0.03)
      ->UseRealTime();
}

void bare(const device_memory_resource& resource, cudaStream_t stream, std::size_t size = bytes) {
  resource.deallocate(stream, resource.allocate(stream, size), size);
}

void with_thrust_allocator(const device_memory_resource& resource, cudaStream_t stream) {
  const thrust_allocator<char> allocator{resource, stream};
  allocator.deallocate(allocator.allocate(bytes), bytes);
}

/// Its live blocks are spread over more memory than a lowered limit allows, so every call must count.
void renew_beyond_limit(const benchmark::State& state) {
  static std::vector<unique_buffer<char>> scattered;
  scattered.clear();
  renew_default_pool<backing::automatic>(state);
  scattered.resize(4096);
  for (auto& buffer : scattered) buffer = {cudaStreamLegacy, 128 * bytes};
  for (std::size_t i = 0; i < scattered.size(); i += 2) scattered[i].reset();
  default_device_pool().set_max_pool_size(std::size_t{1536} << 20);
}

void add_scopes() {
  using own = const device_memory_resource&;
  static std::optional<scoped_resource<>> tenant;
  const auto renew = [](const benchmark::State& state) {
    renew_default_pool<backing::automatic>(state);
    tenant.emplace(device_memory_resource{}, "tenant", 1000 * bytes);
  };
  const auto alone = []() -> device_memory_resource { return scoped_resource{no_scope(), "query", bytes}; };
  const auto in_tenant = []() -> device_memory_resource { return scoped_resource{*tenant, "query", bytes}; };
  const auto call = [](own r, cudaStream_t s) { bare(r, s); };
  const auto make = [](own r, cudaStream_t) { const scoped_resource query{r, "query 17", bytes}; };
  add("a scope each", call, renew, alone);
  add("a scope each, in one tenant", call, renew, in_tenant);
  add("making a scope", make);
  add("making a scope in one tenant", make, renew, []() -> device_memory_resource { return *tenant; });
}

void add_idioms() {
  using shared = const device_memory_resource&;
  add("bare", [](shared r, cudaStream_t s) { bare(r, s); });
  add("bare, per-thread stream", [](shared r, cudaStream_t) { bare(r, cudaStreamPerThread); });
  // Its threads keep passing each other's part of the live peak.
  add("bare, random sizes", [](shared r, cudaStream_t s) {
    thread_local std::minstd_rand random{std::random_device{}()};
    bare(r, s, 1 + random() % (64 * bytes));
  });
  add("try_allocate", [](shared r, cudaStream_t s) { r.deallocate(s, r.try_allocate(s, bytes), bytes); });
  add("default resource", [](shared, cudaStream_t s) { bare(device_memory_resource{}, s); });
  add("buffer", [](shared r, cudaStream_t s) { const unique_buffer<char> buffer{s, r, bytes}; });
  add("buffer on a default resource",
      [](shared, cudaStream_t s) { const unique_buffer<char> buffer{s, device_memory_resource{}, bytes}; });
  add("buffer with no resource", [](shared, cudaStream_t s) { const unique_buffer<char> buffer{s, bytes}; });
  add("scratch of exec_policy", [](shared r, cudaStream_t s) {
    auto policy = exec_policy(s, r);
    const auto scratch = thrust::get_temporary_buffer<char>(policy, bytes);
    thrust::return_temporary_buffer(policy, scratch.first, scratch.second);
  });
  add("thrust_allocator, per-thread stream",
      [](shared r, cudaStream_t) { with_thrust_allocator(r, cudaStreamPerThread); });
  add("thrust_allocator, with its wait", with_thrust_allocator);
  add("its wait alone", [](shared, cudaStream_t s) { check(cudaStreamSynchronize(s)); });
  add("allocate_sync", [](shared r, cudaStream_t) { r.deallocate_sync(r.allocate_sync(bytes), bytes); });
  add("host_allocator", [](shared, cudaStream_t) {
    const host_allocator<char> allocator;
    allocator.deallocate(allocator.allocate(bytes), bytes);
  });
  add("malloc_async", [](shared, cudaStream_t s) {
    void* block = nullptr;
    check(malloc_async(&block, bytes, s));
    check(free_async(block, s));
  });
  add("bare, beyond a lowered limit", [](shared r, cudaStream_t s) { bare(r, s); }, renew_beyond_limit);
  add("bare, plain", [](shared r, cudaStream_t s) { bare(r, s); }, renew_default_pool<backing::plain>);
  const auto drop_in = [](shared, cudaStream_t) {
    void* block = nullptr;
    check(cupool::malloc(&block, bytes));
    check(cupool::free(block));
  };
  static const device_memory_pool first_default = default_device_pool();
  add("malloc and free", drop_in, [](const benchmark::State&) { set_default_pool(first_default); });
  add("malloc and free, after set_default_pool", drop_in);
  add("cudaMalloc and cudaFree", [](shared, cudaStream_t) {
    void* block = nullptr;
    check(cudaMalloc(&block, bytes));
    check(cudaFree(block));
  });
}

}  // namespace
}  // namespace cupool::bench

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (cudaSetDevice(0) != cudaSuccess) {
    std::puts("skipped: no GPU");
    return 4;
  }
  cupool::bench::add_idioms();
  cupool::bench::add_scopes();
  cupool::bench::add_growth_benchmarks();
  cupool::bench::add_limit_benchmarks();
  cupool::bench::add_sleep_benchmarks();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
