// The check of the recorder that runs both on the simulated driver and on a GPU.
#pragma once

#include <catch2/catch_test_macros.hpp>
#include <cupool/resources.hpp>
#include <cupool/trace.hpp>
#include <thread>
#include <vector>

#include "replay/scratch_folder.hpp"
#include "trace_reader.hpp"

namespace cupool::test {

/// Synchronous blocks pass between the threads, so a row out of order would show an address live twice.
inline void check_threaded_recording(const std::vector<cudaStream_t>& streams) {
  constexpr std::size_t rounds = 2000;
  const scratch_folder folder;
  const device_memory_resource resource{device_memory_pool{0}};
  start_trace(folder.path("t.csv"));
  std::vector<std::thread> threads;
  threads.reserve(streams.size());
  for (cudaStream_t stream : streams) {
    threads.emplace_back([&resource, stream] {
      for (std::size_t bytes = 1; bytes <= rounds; ++bytes) {
        void* const block = resource.allocate(stream, bytes);
        resource.deallocate_sync(resource.allocate_sync(256), 256);
        resource.deallocate(stream, block, bytes);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  REQUIRE(stop_trace() == std::vector{folder.path("t.csv")});

  const replay::trace trace = replay::read_trace(folder.path("t.csv"));
  CHECK(trace.allocations == resource.pool().statistics().allocations);
  CHECK(trace.events.size() == streams.size() * rounds * 4);
  CHECK(trace.threads.size() == streams.size());
  CHECK(trace.streams.size() == streams.size() + 1);
  CHECK(trace.unfreed_blocks == 0);
  CHECK(trace.warnings.empty());
}

}  // namespace cupool::test
