// A segment that goes back on another stream than the one that got it, while the driver fails or another
// thread intervenes.
#include <core/probe.hpp>
#include <core/simulated.hpp>
#include <thread>

using namespace cupool;
using namespace cupool::test;

namespace {

constexpr std::size_t large = 96 * MiB;

/// A block whose earlier owner's work is still queued on `stream`.
void* still_in_use(simulator::machine& machine, const subject& pool, CUstream stream) {
  void* const earlier = pool.allocate(stream, large);
  machine.keep_busy(stream, 100);
  machine.write(stream, earlier, large, 1);
  pool.free(stream, earlier);
  void* const again = pool.allocate(stream, large);
  REQUIRE(again == earlier);
  return again;
}

}  // namespace

TEST_CASE("a segment stays in the cache if the freeing stream cannot be put behind its allocation") {
  checked_machine machine;
  const subject pool{{kind::device, GENERATE(true, false)}};
  CUstream freeing = machine.create_stream();
  void* const p = still_in_use(machine, pool, machine.create_stream());
  machine.fail("cuStreamWaitEvent", CUDA_ERROR_UNKNOWN);
  pool.free(freeing, p);
  CHECK(machine.failed_symbols() == std::vector<std::string>{"cuStreamWaitEvent"});
  void* const next = pool.allocate(freeing, large);
  machine.expect_unused(freeing, next, large);
  pool.free(freeing, next);
  CHECK(pool.drains());
}

TEST_CASE("an event that a freeing stream is about to wait for is not recorded on another") {
  checked_machine machine;
  const subject pool{{kind::device, true}};
  CUstream owner = machine.create_stream();
  CUstream freeing = machine.create_stream();
  CUstream slow = machine.create_stream();
  void* const small = pool.allocate(cpu, 256);
  machine.keep_busy(owner, 100);
  void* const p = pool.allocate(owner, large);
  machine.keep_busy(slow, 100'000);
  machine.before_blocking_calls([&] {
    machine.before_blocking_calls({});
    std::thread{[&] {
      machine.synchronize(owner);
      inside(pool, [](auto& cache) CUPOOL_LOCKED {
        for (detail::stream_heap& item : cache.heaps.all()) detail::poll_fences(item);
      });
      pool.record_use(small, slow);
    }}.join();
  });
  pool.free(freeing, p);
  CHECK(machine.calls("cuStreamWaitEvent") == 1);
  CHECK(!machine.is_busy(freeing));
  pool.free(cpu, small);
}

TEST_CASE("a cached block that was used again does not go back behind its segment's birth alone") {
  checked_machine machine;
  const subject pool{{kind::device, true}};
  constexpr std::size_t bytes = 40 * MiB;
  CUstream owner = machine.create_stream();
  CUstream freeing = machine.create_stream();
  machine.keep_busy(owner, 100);
  for (int round = 0; round < 2; ++round) {
    void* const earlier = pool.allocate(owner, bytes);
    machine.write(owner, earlier, bytes, 1);
    pool.free(owner, earlier);
  }
  REQUIRE(pool.statistics().cached_bytes == bytes);
  pool.free(freeing, pool.allocate(owner, bytes));
  void* const next = pool.allocate(freeing, bytes);
  machine.expect_unused(freeing, next, bytes);
  pool.free(freeing, next);
}

TEST_CASE("a free that returns another stream's segment records the fence that its own stream owes") {
  checked_machine machine;
  const subject pool{{kind::device, true}};
  CUstream owner = machine.create_stream();
  CUstream freeing = machine.create_stream();
  for (int i = 0; i < 200; ++i) pool.free(freeing, pool.allocate(freeing, 40 * MiB));
  void* const p = pool.allocate(owner, 36 * MiB);
  inside(pool, [](auto& cache) CUPOOL_LOCKED {
    for (detail::stream_heap& item : cache.heaps.all()) detail::request_fence(item);
  });
  const std::uint64_t frees = machine.calls("cuMemFreeAsync"), records = machine.calls("cuEventRecord");
  pool.free(freeing, p);
  CHECK(machine.calls("cuMemFreeAsync") == frees + 1);
  CHECK(machine.calls("cuEventRecord") == records + 1);
}

TEST_CASE("a segment that another process may have mapped does not go back with a free on another stream") {
  checked_machine machine;
  const subject pool{{kind::device, true}};
  const detail::pool_access access = pool.access();
  void* const p = pool.allocate(cpu, large);
  const detail::loan lent = access.lend(p, large);
  access.begin_export(lent);
  access.end_loan(lent);
  pool.free(machine.create_stream(), p);
  CHECK(access.spans(p));
  access.end_export(lent);
  CHECK(pool.drains());
}
