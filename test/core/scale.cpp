// What stays bounded, and what a hit costs in driver calls, in simulation.
#include <core/probe.hpp>
#include <core/simulated.hpp>
#include <random>
#include <set>

using namespace cupool;
using namespace cupool::test;

TEST_CASE("a hit asks the driver four questions and records no event") {
  checked_machine machine;
  const subject pool{{kind::device, true}};
  CUstream stream = machine.create_stream();
  const auto round = [&] {
    for (const std::size_t bytes : {4 * KiB, 16 * MiB}) pool.free(stream, pool.allocate(stream, bytes));
  };
  for (int i = 0; i < 100; ++i) round();
  const std::uint64_t before = machine.calls();
  round();
  CHECK(machine.calls() - before == 8);
}

TEST_CASE("heaps, events and memory stay bounded over a million short-lived streams") {
  simulator::machine_description description;
  description.recycle_stream_handles = GENERATE(true, false);
  description.check_order = false;
  checked_machine machine{description};
  const subject pool{{kind::device, true}};
#ifdef NDEBUG
  constexpr int streams = 1'000'000;
#else
  constexpr int streams = 20'000;
#endif
  for (int i = 0; i < streams; ++i) {
    CUstream stream = machine.create_stream();
    void* const p = pool.allocate(stream, 4 * KiB);
    machine.keep_busy(stream, 4);
    pool.free(stream, p);
    machine.destroy_stream(stream);
    machine.advance(1);
  }
  CHECK(inside(pool, [](auto& cache) CUPOOL_LOCKED { return cache.heaps.all().size(); }) < 1100);
  CHECK(machine.count().events < 1100);
  CHECK(pool.statistics().peak_reserved_bytes <= 32 * MiB);
  CHECK(machine.calls("cuCtxSynchronize") == 0);
}

TEST_CASE("streams that earn unfenced frees and then die strand a bounded amount") {
  checked_machine machine;
  const subject pool{{kind::device, true}};
  for (int i = 0; i < 500; ++i) {
    CUstream stream = machine.create_stream();
    pool.earn_allowance(stream);
    machine.destroy_stream(stream);
  }
  CHECK(pool.statistics().cached_bytes <= 2 * MiB);
  CHECK(pool.drains());
}

TEST_CASE("short-lived streams that each leave a block behind share segments") {
  checked_machine machine;
  const subject pool{{kind::device, true}};
  std::vector<void*> blocks(500);
  for (void*& block : blocks) {
    CUstream stream = machine.create_stream();
    block = pool.allocate(stream, 4 * KiB);
    machine.destroy_stream(stream);
  }
  CHECK(pool.statistics().cached_bytes <= 4 * MiB);
  for (void* block : blocks) pool.free(cpu, block);
}

TEST_CASE(
    "short-lived streams leave no heaps behind, even if their blocks live on in segments of their own") {
  checked_machine machine;
  const subject pool{{kind::device, true}};
  std::vector<void*> blocks(500);
  for (void*& block : blocks) {
    CUstream stream = machine.create_stream();
    block = pool.allocate(stream, 2 * MiB);
    machine.destroy_stream(stream);
    machine.advance(1);
  }
  CHECK(inside(pool, [](auto& cache) CUPOOL_LOCKED { return cache.heaps.all().size(); }) < 50);
  for (void* block : blocks) pool.free(cpu, block);
}

TEST_CASE("streams that only free reuse the events of the fences that have completed") {
  checked_machine machine;
  const subject pool{{kind::device, true}};
  std::vector<CUstream> streams(100);
  for (CUstream& stream : streams) stream = machine.create_stream();
  std::vector<void*> blocks(1000);
  for (void*& block : blocks) block = pool.allocate(cpu, 256);
  const std::size_t at_first = machine.count().events;
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    pool.free(streams[i % streams.size()], blocks[i]);
    machine.synchronize_all();
  }
  CHECK(machine.count().events == at_first);
}

TEST_CASE("a producer and a consumer use a bounded number of events and segments") {
  checked_machine machine;
  const subject pool{{kind::device, true}};
  CUstream producer = machine.create_stream();
  CUstream consumer = machine.create_stream();
  for (int i = 0; i < 10000; ++i) {
    void* const p = pool.allocate(producer, 64 * KiB);
    machine.expect_unused(producer, p, 64 * KiB);
    machine.wait(consumer, producer);
    machine.keep_busy(consumer, 1);
    machine.write(consumer, p, 64 * KiB, 1);
    pool.free(consumer, p);
    if (i % 100 == 99) machine.advance(100);
  }
  CHECK(machine.count().events == detail::event_pool::refill);
  CHECK(pool.statistics().cached_bytes <= 16 * MiB);
}

TEST_CASE("ended pools make way when no new one can be created, and not before") {
  simulator::machine_description description;
  description.most_pools = 20;
  checked_machine machine{description};
  CUstream stream = machine.create_stream();
  for (int i = 0; i < 50; ++i) subject{{kind::device, true}}.earn_allowance(stream);
  CHECK(machine.calls("cuCtxSynchronize") <= 2 * description.most_pools);
  CHECK(machine.count().pools == 10);
}

TEST_CASE("a nearly full GPU still serves small blocks from the cache") {
  simulator::machine_description description;
  description.gpus[0].memory = 1024 * MiB;
  description.check_order = false;
  simulator::machine machine{description};
  const subject pool{{kind::device, true}};
  CUstream stream = machine.create_stream();
  for (int i = 0; i < 16 * 1024; ++i) (void)pool.allocate(stream, 64 * KiB);
  CHECK(pool.statistics().driver_calls < 600);
}

TEST_CASE("a heap that hands its segments on does not keep their records") {
  simulator::machine_description description;
  description.recycle_stream_handles = false;
  simulator::machine machine{description};
  const subject pool{{kind::device, true}};
  for (int i = 0; i < 300; ++i) {
    CUstream stream = machine.create_stream();
    for (int block = 0; block < 10; ++block) (void)pool.allocate(stream, 256);
  }
  CHECK(inside(pool, [](auto& cache) { return cache.heaps.records(); }) < 20'000);
}

TEST_CASE("a shareable pool neither makes nor splits segments above the size that can be shared") {
  const checked_machine machine;
  memory_pool_properties properties;
  properties.allocation_handle_type = cudaMemHandleTypePosixFileDescriptor;
  const subject pool{{kind::device, true}, properties};
  void* const huge = pool.allocate(cpu, 48 * KiB * MiB);
  void* const beside = pool.allocate(cpu, 2 * MiB);
  pool.free(cpu, huge);
  for (const segment_info& segment : pool.pool().snapshot().segments) CHECK(segment.size <= 2 * KiB * MiB);
  pool.free(cpu, beside);
}

TEST_CASE("streams that take turns need no new events, which could not be made behind a backlog") {
  checked_machine machine;
  const subject pool{{kind::device, true}};
  const std::uint64_t events = machine.calls("cuEventCreate");
  const std::uint64_t streams = machine.calls("cuStreamCreate");
  for (int i = 0; i < 500; ++i) {
    CUstream stream = machine.create_stream();
    for (int block = 0; block < 20; ++block) pool.free(stream, pool.allocate(cpu, 256));
  }
  CHECK(machine.calls("cuEventCreate") == events);
  CHECK(machine.calls("cuStreamCreate") == streams);
  CHECK(machine.calls("cuEventDestroy_v2") == 0);
}

TEST_CASE("more streams can have a fence pending than there were events at first") {
  checked_machine machine;
  const subject pool{{kind::device, true}};
  for (int i = 0; i < 500; ++i) {
    CUstream stream = machine.create_stream();
    machine.keep_busy(stream, 1000);
    pool.free(stream, pool.allocate(cpu, 256));
  }
  CHECK(pool.drains());
  CHECK(machine.calls("cuCtxSynchronize") == 0);
}
