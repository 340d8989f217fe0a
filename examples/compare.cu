// A one-second comparison with cudaMallocAsync. The programs in benchmarks/ are the careful version.

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <random>
#include <vector>

#include <cupool/cupool.hpp>

#include "common.hpp"

namespace {

/// cudaMallocAsync at its fastest: with the release threshold raised, so that its pool keeps its memory.
struct driver_pool {
  driver_pool() {
    cudaMemPool_t pool = nullptr;
    std::uint64_t threshold = UINT64_MAX;
    example::check(cudaDeviceGetDefaultMemPool(&pool, 0));
    example::check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold));
  }
  void* allocate(cudaStream_t stream, std::size_t bytes) const {
    void* block = nullptr;
    example::check(cudaMallocAsync(&block, bytes, stream));
    return block;
  }
  void deallocate(cudaStream_t stream, void* block, std::size_t) const {
    example::check(cudaFreeAsync(block, stream));
  }
};

struct workload {
  const char* name;
  std::vector<std::size_t> sizes;
  std::size_t live;
  bool launch;
};

__global__ void touch(char* block) { *block = 1; }

/// Nanoseconds to free the oldest live block and allocate the next size.
template <class Allocator>
double time_pair(const Allocator& allocator, const workload& work, const example::stream& stream) {
  struct block {
    void* address = nullptr;
    std::size_t bytes = 0;
  };
  std::vector<block> live(work.live);
  std::size_t oldest = 0;
  const auto start = std::chrono::steady_clock::now();
  for (const std::size_t bytes : work.sizes) {
    block& slot = live[oldest];
    if (++oldest == live.size()) oldest = 0;
    if (slot.address) allocator.deallocate(stream.get(), slot.address, slot.bytes);
    slot = {allocator.allocate(stream.get(), bytes), bytes};
    if (work.launch) touch<<<1, 1, 0, stream.get()>>>(static_cast<char*>(slot.address));
  }
  for (const block& slot : live) allocator.deallocate(stream.get(), slot.address, slot.bytes);
  stream.synchronize();
  const std::chrono::duration<double, std::nano> elapsed = std::chrono::steady_clock::now() - start;
  return elapsed.count() / static_cast<double>(work.sizes.size());
}

std::vector<std::size_t> log_uniform_sizes(std::size_t count) {
  std::mt19937 random;
  std::uniform_real_distribution<double> exponent{8, 20};
  std::vector<std::size_t> sizes(count);
  for (auto& size : sizes) size = static_cast<std::size_t>(std::exp2(exponent(random)));
  return sizes;
}

double median(std::vector<double> times) {
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

bool compare() {
  const cupool::device_memory_resource cached;
  const driver_pool driver;
  const example::stream stream;
  const std::array<workload, 3> workloads{{
      {"4 KiB", std::vector<std::size_t>(20'000, 4096), 1, false},
      {"256 B to 1 MiB, 1,000 live", log_uniform_sizes(20'000), 1'000, false},
      {"4 KiB with a kernel launch", std::vector<std::size_t>(5'000, 4096), 1, true},
  }};

  std::printf("%-28s %16s %8s %7s\n", "allocate + free, ns", "cudaMallocAsync", "cupool", "ratio");
  for (const workload& work : workloads) {
    std::vector<double> theirs;
    std::vector<double> ours;
    for (int round = 0; round < 7; ++round) {
      theirs.push_back(time_pair(driver, work, stream));
      ours.push_back(time_pair(cached, work, stream));
    }
    std::printf("%-28s %16.0f %8.0f %6.1fx\n", work.name, median(theirs), median(ours),
                median(theirs) / median(ours));
  }
  return cudaGetLastError() == cudaSuccess;
}

}  // namespace

int main() { return example::run(compare); }
