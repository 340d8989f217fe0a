// Checks on machines and at sizes that only the simulator has.
#include <core/checked_stage.hpp>
#include <core/simulated.hpp>
#include <thread>

using namespace cupool;
using namespace cupool::test;

TEST_CASE("a pool without checks loads no kernel and launches none") {
  checked_machine machine;
  const subject pool{{kind::device, true}};
  pool.free(cpu, pool.allocate(cpu, KiB));
  CHECK(pool.pool().check());
  CHECK(machine.calls("cuLibraryLoadData") + machine.calls("cuLaunchKernel") +
            machine.calls("cuMemFree_v2") ==
        0);
}

TEST_CASE("an allocation and a free take one launch each, and the quarantine stays within its size") {
  const expected_faults faults;
  checked_machine machine;
  const subject pool{on_pages, with_checks()};
  CUstream stream = machine.create_stream();
  machine.keep_busy(stream, 1'000'000);
  for (std::size_t i = 0; i < 3000; ++i)
    pool.free(stream, pool.allocate(stream, i + (i % 2 == 0 ? 100 : 30 * MiB)));
  CHECK(machine.calls("cuLaunchKernel") == 6000);
  CHECK(pool.statistics().peak_reserved_bytes <= 512 * MiB);
}

TEST_CASE(
    "a request of the size of a block that has left the quarantine takes no launch, and has its patterns") {
  const expected_faults faults;
  checked_machine machine;
  const subject pool{on_pages, with_checks()};
  CUstream stream = machine.create_stream();
  constexpr std::size_t bytes = MiB - 3;
  for (int i = 0; i < 1000; ++i) {
    void* const block = pool.allocate(stream, bytes, i % 100 == 99 ? MiB : 256);
    CHECK(reinterpret_cast<std::uintptr_t>(block) % (i % 100 == 99 ? MiB : 256) == 0);
    machine.expect(stream, block, bytes, poison);
    machine.write(stream, block, bytes + (i == 900 ? 1 : 0), 1);
    pool.free(stream, block);
  }
  CHECK(machine.calls("cuLaunchKernel") < 1100);
  CHECK(pool.statistics().allocations == 1000);
  CHECK(faults.found_by_check(pool).offset == bytes);
}

TEST_CASE("a block that leaves the quarantine while another stream still uses it serves no request") {
  const expected_faults faults;
  checked_machine machine;
  const subject pool{on_pages, with_checks()};
  CUstream stream = machine.create_stream(), reader = machine.create_stream();
  constexpr std::size_t bytes = MiB - 3;
  void* const used = pool.allocate(stream, bytes);
  machine.keep_busy(reader, 1'000'000);
  pool.record_stream(used, reader);
  pool.free(stream, used);
  for (int i = 0; i < 200; ++i) {
    void* const block = pool.allocate(stream, bytes);
    REQUIRE(block != used);
    pool.free(stream, block);
  }
}

TEST_CASE("a block that waits in quarantine takes no live bytes beyond a lowered limit") {
  const expected_faults faults;
  checked_machine machine;
  const subject pool{on_pages, with_checks()};
  CUstream stream = machine.create_stream();
  std::vector<void*> blocks(200);
  for (void*& block : blocks) block = pool.allocate(stream, MiB);
  pool.pool().set_max_pool_size(8 * MiB);
  for (; blocks.size() > 20; blocks.pop_back()) pool.free(stream, blocks.back());
  CHECK(pool.try_allocate(stream, MiB) == nullptr);
  for (void* block : blocks) pool.free(stream, block);
}

TEST_CASE("short-lived streams leave no more than the quarantine's size, and no events") {
  const expected_faults faults;
  checked_machine machine;
  const subject pool{on_pages, with_checks()};
  for (int i = 0; i < 2000; ++i) {
    CUstream stream = machine.create_stream();
    pool.free(stream, pool.allocate(stream, 16 * MiB));
    machine.destroy_stream(stream);
    machine.advance(1);
  }
  CHECK(pool.statistics().peak_reserved_bytes <= 1280 * MiB);
  const simulator::census now = machine.count();
  CHECK(now.events <= 2000);
  CHECK(now.streams <= 8);
}

TEST_CASE("on a full card, the quarantine gives way to its own pool and to another") {
  const expected_faults faults;
  simulator::machine_description description;
  description.gpus[0].memory = 1024 * MiB;
  checked_machine machine{description};
  const subject pool{{kind::device, true, GENERATE(backing::driver_pool, backing::pages)}, with_checks()};
  const subject asking = GENERATE(true, false) ? pool : subject{on_pages};
  CUstream stream = machine.create_stream(), other = machine.create_stream();
  machine.keep_busy(stream, 100);
  pool.free(stream, pool.allocate(stream, 800 * MiB));
  asking.free(other, asking.allocate(other, 800 * MiB));
}

TEST_CASE("checks launch nothing on memory that the GPU cannot or must not touch") {
  const expected_faults faults;
  simulator::machine_description description = with_gpus(2);
  description.gpus[0].concurrent_managed_access = false;
  checked_machine machine{description};
  const auto launches_for = [&](const subject& pool, CUstream stream) {
    const std::uint64_t before = machine.calls("cuLaunchKernel");
    pool.free(stream, pool.allocate(stream, KiB));
    return machine.calls("cuLaunchKernel") - before;
  };
  CHECK(launches_for(subject{{kind::managed, true, backing::plain}, with_checks()}, cpu) == 0);
  const subject on_device{{kind::device, true}, with_checks()};
  machine.set_device(1);
  CHECK(launches_for(on_device, machine.create_stream()) == 0);
  machine.set_device(0);
  const subject pinned{{kind::pinned, true, backing::driver_pool}, with_checks()};
  void* const older = pinned.allocate(cpu, KiB);
  pinned.pool().disable_access_from(0);
  const std::uint64_t before = machine.calls("cuLaunchKernel");
  pinned.free(cpu, older);
  CHECK(launches_for(pinned, cpu) + machine.calls("cuLaunchKernel") == before);
  pinned.pool().enable_access_from(0);
  CHECK(launches_for(pinned, cpu) == 2);
}

TEST_CASE("checks go on after a device reset, and forget the blocks that it has destroyed") {
  const expected_faults faults;
  checked_machine machine;
  const subject pool{{kind::device, true, backing::driver_pool}, with_checks()};
  void* const survivor = pool.allocate(cpu, 100);
  {
    const subject plain{on_plain, with_checks()};
    static_cast<void>(plain.allocate(cpu, 100));
    plain.free(cpu, plain.allocate(cpu, 100));
    machine.reset_device(0);
    machine.set_device(0);
  }
  CUstream stream = machine.create_stream();
  machine.write(stream, survivor, 101, 1);
  pool.free(stream, survivor);
  CHECK(faults.found_by_check(pool).pointer == survivor);
}

TEST_CASE("what checks have found before a kernel's crash is still reported") {
  const expected_faults faults;
  simulator::machine machine;
  const subject pool{{kind::device, true}, with_checks()};
  CUstream stream = machine.create_stream();
  void* const block = pool.allocate(stream, 100);
  machine.keep_busy(stream, 100);
  machine.write(stream, block, 101, 1);
  pool.free(stream, block);
  machine.raise_sticky_error();
  CHECK_THROWS_AS(pool.pool().check(), cuda_error);
  CHECK(faults.only().pointer == block);
}

TEST_CASE("a wake on another thread arms no block that a sleep is about to unmap") {
  const expected_faults faults;
  checked_machine machine;
  const subject pool = cached_pool_on(backing::pages, with_checks());
  void* const block = pool.allocate(cpu, KiB);
  for (int round = 0; round < 300; ++round) {
    std::thread waking{[&] { machine.set_device(0), pool.pool().wake(), pool.pool().wake(); }};
    pool.pool().sleep(contents::discard);
    waking.join();
    CHECK(pool.pool().check());
  }
  pool.free(cpu, block);
}

TEST_CASE("a block that is larger than the quarantine leaves it at the next allocation") {
  const expected_faults faults;
  checked_machine machine;
  const subject pool{{kind::device, true, GENERATE(backing::driver_pool, backing::pages)}, with_checks()};
  CUstream stream = machine.create_stream();
  machine.keep_busy(stream, 1'000'000);
  for (int i = 0; i < 5; ++i) pool.free(stream, pool.allocate(stream, 8192 * MiB));
  CHECK(pool.statistics().peak_reserved_bytes <= 8300 * MiB);
}

TEST_CASE("a dedicated block can fill a limit, and its figures end with its context") {
  const expected_faults faults;
  checked_machine machine;
  const subject pool{{kind::device, true}, with_checks(capped_at(256 * MiB))};
  const detail::pool_access access = pool.access();
  for (int i = 0; i < 2; ++i) {
    CHECK(access.free_dedicated_later(access.allocate_dedicated(MiB)));
    CHECK(access.free_dedicated_later(access.allocate_dedicated(256 * MiB)));
  }
  static_cast<void>(access.allocate_dedicated(MiB));
  CUcontext own = machine.create_context();
  machine.set_context(own);
  void* const freed = access.allocate_dedicated(2 * MiB);
  static_cast<void>(access.allocate_dedicated(4 * MiB));
  CHECK(pool.statistics().live_bytes == 7 * MiB);
  machine.reset_device(0);
  CHECK(pool.statistics().live_bytes == 6 * MiB);
  CHECK(access.free_dedicated_later(freed));
  machine.set_device(0);
  machine.destroy_context(own);
  CHECK(pool.statistics().live_bytes == 0);
}
