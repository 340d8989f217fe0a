// What batches of frees save, and what they may leave without a fence, in simulation.
#include <core/probe.hpp>
#include <core/simulated.hpp>

using namespace cupool;
using namespace cupool::test;

TEST_CASE("small frees on another stream share their fences, unless the pool has a limit or a threshold") {
  checked_machine machine;
  memory_pool_properties properties;
  const int bound = GENERATE(0, 1, 2);
  if (bound == 1) properties.max_pool_size = 1024 * MiB;
  if (bound == 2) properties.release_threshold = 1024 * MiB;
  const subject pool = cached_device_pool(properties);
  CUstream owner = GENERATE(true, false) ? machine.create_stream() : nullptr;
  CUstream user = machine.create_stream();
  constexpr std::uint64_t frees = 6400;
  const auto relay = [&] {
    const std::uint64_t before = machine.calls("cuEventRecord");
    for (std::uint64_t i = 0; i < frees; ++i, machine.advance(1))
      pool.free(user, pool.allocate(owner, 4 * KiB));
    return machine.calls("cuEventRecord") - before;
  };
  relay();
  CHECK(relay() == (bound == 0 ? frees / 64 : frees));
  CHECK(pool.statistics().cached_bytes <= 2 * MiB);
}

TEST_CASE("a stream that frees a few blocks of another leaves none without a fence") {
  checked_machine machine;
  const subject pool = cached_device_pool();
  for (int streams = 0; streams < 20; ++streams) {
    CUstream user = machine.create_stream();
    for (int i = 0; i < 50; ++i) pool.free(user, pool.allocate(cpu, 4 * KiB));
    machine.destroy_stream(user);
  }
  CHECK(pool.drains());
  CHECK(machine.calls("cuCtxSynchronize") == 0);
}

TEST_CASE("streams that free in batches and then die strand a bounded amount") {
  simulator::machine_description description;
  description.recycle_stream_handles = GENERATE(true, false);
  checked_machine machine{description};
  const subject pool{{kind::device, true}};
  CUstream owner = machine.create_stream();
  for (int streams = 0; streams < 100; ++streams) {
    CUstream user = machine.create_stream();
    pool.earn_batches(owner, user);
    for (int i = 0; i < 10; ++i, machine.advance(10)) pool.free(user, pool.allocate(owner, 512 * KiB));
    machine.destroy_stream(user);
  }
  CHECK(pool.statistics().peak_reserved_bytes <= 32 * MiB);
  CHECK(machine.calls("cuCtxSynchronize") == 0);
  CHECK(pool.drains());
}

TEST_CASE("however many streams die with a batch, few heaps wait for them") {
  checked_machine machine;
  const subject pool{{kind::device, true}};
  for (int streams = 0; streams < 300; ++streams, machine.advance(10)) {
    CUstream user = machine.create_stream();
    pool.earn_batches(cpu, user);
    machine.destroy_stream(user);
  }
  CHECK(inside(pool, [](auto& cache) CUPOOL_LOCKED { return cache.heaps.all().size(); }) < 20);
  CHECK(pool.drains());
}

TEST_CASE("a stream of another context does not join the batch of the stream whose handle it has") {
  checked_machine machine;
  const subject pool = cached_device_pool();
  CUstream old = machine.create_stream();
  pool.earn_batches(cpu, old);
  void* const block = pool.allocate(cpu, 4 * KiB);
  machine.destroy_stream(old);
  machine.set_context(machine.create_context());
  CUstream recycled = machine.create_stream();
  REQUIRE(recycled == old);
  machine.keep_busy(recycled, 1000);
  machine.write(recycled, block, 4 * KiB, 1);
  pool.free(recycled, block);
  machine.set_device(0);
  CHECK(pool.drains());
}

TEST_CASE("a block that was freed in a capture comes back with the stream's next free, even in a batch") {
  checked_machine machine;
  const subject pool{{kind::device, true}};
  CUstream user = machine.create_stream();
  pool.earn_batches(cpu, user);
  void* const block = pool.allocate(cpu, 4 * KiB);
  machine.begin_capture(user);
  pool.free(user, block);
  machine.destroy_graph(machine.end_capture(user));
  pool.free(user, pool.allocate(cpu, 4 * KiB));
  machine.advance(1000);
  CHECK(pool.drains());
  CHECK(machine.calls("cuCtxSynchronize") == 0);
}

TEST_CASE("a capture does not get back a block of its own that a stream outside it frees in a batch") {
  checked_machine machine;
  const subject pool{{kind::device, true}};
  CUstream owner = machine.create_stream(), user = machine.create_stream(),
           capturing = machine.create_stream();
  pool.earn_batches(owner, user);
  machine.begin_capture(capturing);
  void* const freed = pool.allocate(capturing, 16 * KiB);
  pool.free(user, freed);
  pool.earn_batches(owner, user);  // These frees end that batch.
  machine.advance(10);
  std::vector<void*> later(200);
  for (void*& block : later) block = pool.allocate(capturing, 16 * KiB);
  CHECK(std::count(later.begin(), later.end(), freed) == 0);
  for (void* block : later) pool.free(capturing, block);
  machine.destroy_graph(machine.end_capture(capturing));
}
