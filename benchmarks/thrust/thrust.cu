// sort, scan and copy_if on vectors that each iteration creates and destroys, with three allocators.
// Names are algorithm/elements/stream/allocator. Compare medians from one run:
//   benchmark_thrust --benchmark_repetitions=9 --benchmark_enable_random_interleaving
//                    --benchmark_report_aggregates_only --benchmark_min_time=0.02
//
// A small cudaMalloc is much cheaper while another small block keeps its page mapped. With --resident the
// program holds such a block, which is the best case for Thrust's default allocator.

#include <benchmark/benchmark.h>
#include <thrust/copy.h>
#include <thrust/device_malloc_allocator.h>
#include <thrust/scan.h>
#include <thrust/sort.h>

#include <cstdint>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include <cupool/cupool.hpp>
#include <cupool/thrust.hpp>

namespace {

using key = std::uint32_t;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error{cudaGetErrorString(status)};
}

/// The least that is correct on cudaMallocAsync. Thrust fills a vector on the default stream, so storage
/// from another stream must be waited for. Scratch space need not be.
template <class T>
struct malloc_async_allocator : thrust::device_malloc_allocator<T> {
  template <class U>
  struct rebind {
    using other = malloc_async_allocator<U>;
  };

  __host__ __device__ malloc_async_allocator(cudaStream_t stream = nullptr, bool wait = false)
      : stream{stream}, wait{wait} {}

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): how Thrust's base is meant to be used
  thrust::device_ptr<T> allocate(std::size_t count) {
    void* block = nullptr;
    check(cudaMallocAsync(&block, count * sizeof(T), stream));
    if (wait) check(cudaStreamSynchronize(stream));
    return thrust::device_ptr<T>{static_cast<T*>(block)};
  }
  void deallocate(thrust::device_ptr<T> block, std::size_t) noexcept { cudaFreeAsync(block.get(), stream); }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)

  cudaStream_t stream;
  bool wait;
};

struct with_default {
  static constexpr const char* name = "thrust_default";
  cudaStream_t stream;
  auto allocator() const { return thrust::device_allocator<key>{}; }
  auto policy() const { return thrust::cuda::par.on(stream); }
};

struct with_malloc_async {
  static constexpr const char* name = "cudaMallocAsync";
  cudaStream_t stream;
  auto allocator() const { return malloc_async_allocator<key>{stream, stream != nullptr}; }
  auto policy() const { return thrust::cuda::par(malloc_async_allocator<char>{stream}).on(stream); }
};

struct with_cupool {
  static constexpr const char* name = "cupool";
  cudaStream_t stream;
  auto allocator() const { return cupool::thrust_allocator<key>{stream}; }
  auto policy() const { return cupool::exec_policy(stream); }
};

struct is_odd {
  __host__ __device__ bool operator()(key value) const { return value % 2 == 1; }
};

enum class algorithm { sort, scan, copy_if };

cupool::unique_buffer<key> random_keys(std::size_t count) {
  std::vector<key> keys(count);
  std::minstd_rand random;
  for (key& value : keys) value = static_cast<key>(random());
  cupool::unique_buffer<key> buffer{cudaStreamLegacy, cupool::device_memory_resource{}, count};
  check(cudaMemcpy(buffer.data(), keys.data(), buffer.size_bytes(), cudaMemcpyHostToDevice));
  check(cudaDeviceSynchronize());
  return buffer;
}

template <class With>
void measure(benchmark::State& state, With with, algorithm which, const key* keys, std::size_t count) {
  using vector = thrust::device_vector<key, decltype(with.allocator())>;
  const thrust::device_ptr<const key> source{keys};
  const auto once = [&] {
    vector input(source, source + static_cast<std::ptrdiff_t>(count), with.allocator());
    if (which == algorithm::sort) {
      thrust::sort(with.policy(), input.begin(), input.end());
      return;
    }
    vector output(count, with.allocator());
    if (which == algorithm::scan) {
      thrust::inclusive_scan(with.policy(), input.begin(), input.end(), output.begin());
    } else {
      thrust::copy_if(with.policy(), input.begin(), input.end(), output.begin(), is_odd{});
    }
  };
  once();
  for ([[maybe_unused]] auto iteration : state) once();
}

template <class With>
void add(const std::string& name, With with, algorithm which, const key* keys, std::size_t count) {
  benchmark::RegisterBenchmark((name + "/" + With::name).c_str(), measure<With>, with, which, keys, count)
      ->UseRealTime()
      ->Unit(benchmark::kMicrosecond);
}

void run(bool resident) {
  const thrust::device_vector<key> neighbour(resident ? 1 : 0);
  const auto keys = random_keys(10'000'000);

  cudaMemPool_t driver_pool = nullptr;
  std::uint64_t threshold = UINT64_MAX;
  check(cudaDeviceGetDefaultMemPool(&driver_pool, 0));
  check(cudaMemPoolSetAttribute(driver_pool, cudaMemPoolAttrReleaseThreshold, &threshold));

  cudaStream_t created = nullptr;
  check(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking));

  for (const auto& [which, label] : {std::pair{algorithm::sort, "sort/"}, std::pair{algorithm::scan, "scan/"},
                                     std::pair{algorithm::copy_if, "copy_if/"}}) {
    for (const std::size_t count : {1'000, 100'000, 10'000'000}) {
      for (cudaStream_t stream : {cudaStream_t{}, created}) {
        const std::string name = label + std::to_string(count) + (stream ? "/own_stream" : "/default_stream");
        add(name, with_default{stream}, which, keys.data(), count);
        add(name, with_malloc_async{stream}, which, keys.data(), count);
        add(name, with_cupool{stream}, which, keys.data(), count);
      }
    }
  }
  benchmark::RunSpecifiedBenchmarks();
  check(cudaStreamDestroy(created));
}

}  // namespace

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  const bool resident = argc == 2 && std::string{argv[1]} == "--resident";
  if (!resident && benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  try {
    run(resident);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
