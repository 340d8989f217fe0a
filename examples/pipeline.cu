// Summarises batches of latency samples with all three pools. Each batch is staged in pinned memory, sorted
// and summed in device memory on one of four streams, and leaves its summary in managed memory for the CPU.
// Every batch allocates and frees all that it needs, and the CPU never waits until the end.

#include <thrust/sort.h>
#include <cub/device/device_reduce.cuh>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <numeric>
#include <random>
#include <vector>

#include <cupool/cupool.hpp>
#include <cupool/thrust.hpp>

#include "common.hpp"

namespace {

using sample = std::uint32_t;

struct summary {
  std::uint64_t total;
  sample median;
  sample p99;
};

constexpr int batch_count = 128;

std::size_t batch_size(int batch) { return 1'000 + std::size_t{7'919} * batch % 100'000; }

void read_batch(int batch, sample* samples) {
  std::minstd_rand random(batch + 1);
  std::generate_n(samples, batch_size(batch), [&] { return static_cast<sample>(random() % 1'000'000); });
}

__global__ void pick_percentiles(const sample* sorted, std::size_t size, summary* result) {
  result->median = sorted[size / 2];
  result->p99 = sorted[size * 99 / 100];
}

void queue_batch(int batch, cudaStream_t stream, const cupool::pinned_memory_resource& pinned,
                 const cupool::device_memory_resource& device, summary* result) {
  const std::size_t size = batch_size(batch);
  const std::size_t bytes = size * sizeof(sample);
  cupool::unique_buffer<sample> samples{stream, device, size};

  // allocate_sync, because the CPU writes at once. Freeing on the stream keeps the block safe for the upload.
  auto* staging = static_cast<sample*>(pinned.allocate_sync(bytes));
  read_batch(batch, staging);
  const cudaError_t upload = cudaMemcpyAsync(samples.data(), staging, bytes, cudaMemcpyHostToDevice, stream);
  pinned.deallocate(stream, staging, bytes);
  example::check(upload);

  thrust::sort(cupool::exec_policy_nosync(stream, device), samples.begin(), samples.end());
  cupool::with_temp_storage(stream, device, [&](void* temp, std::size_t& temp_bytes) {
    return cub::DeviceReduce::Sum(temp, temp_bytes, samples.data(), &result->total, size, stream);
  });
  pick_percentiles<<<1, 1, 0, stream>>>(samples.data(), size, result);
  example::check(cudaGetLastError());
}

bool matches_cpu(int batch, const summary& result) {
  std::vector<sample> samples(batch_size(batch));
  read_batch(batch, samples.data());
  std::sort(samples.begin(), samples.end());
  return result.total == std::accumulate(samples.begin(), samples.end(), std::uint64_t{0}) &&
         result.median == samples[samples.size() / 2] && result.p99 == samples[samples.size() * 99 / 100];
}

void report(const char* name, const cupool::memory_pool_base& pool) {
  const auto statistics = pool.statistics();
  std::printf("%-8s %11zu %13zu %14zu\n", name, static_cast<std::size_t>(statistics.allocations),
              static_cast<std::size_t>(statistics.driver_calls), statistics.peak_reserved_bytes >> 20);
}

template <class Resource>
bool pipeline(const Resource& shared, const char* shared_name) {
  const cupool::pinned_memory_resource pinned{cupool::pinned_memory_pool{}};
  const cupool::device_memory_resource device{cupool::device_memory_pool{}};
  const std::array<example::stream, 4> streams;
  std::vector<summary, cupool::host_allocator<summary, Resource>> results(batch_count, shared);

  for (int batch = 0; batch < batch_count; ++batch) {
    queue_batch(batch, streams[batch % streams.size()].get(), pinned, device, &results[batch]);
  }
  for (const auto& stream : streams) stream.synchronize();

  int correct = 0;
  for (int batch = 0; batch < batch_count; ++batch) correct += matches_cpu(batch, results[batch]);
  std::printf("%d of %d batches on %zu streams match the CPU\n\n", correct, batch_count, streams.size());

  std::printf("%-8s %11s %13s %14s\n", "pool", "allocations", "driver calls", "peak size, MiB");
  report("pinned", pinned.pool());
  report("device", device.pool());
  report(shared_name, shared.pool());
  return correct == batch_count;
}

}  // namespace

int main() {
  return example::run([] {
    example::check(cudaSetDevice(0));
    if (cupool::managed_memory_pool::is_supported()) {
      return pipeline(cupool::managed_memory_resource{cupool::managed_memory_pool{}}, "managed");
    }
    std::puts("Managed pools need CUDA 13 and concurrent managed access: the results go to pinned memory.");
    return pipeline(cupool::pinned_memory_resource{}, "results");
  });
}
