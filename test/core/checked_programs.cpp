// What a correct program keeps under checks.
#include <core/checked_stage.hpp>
#include <core/settings.hpp>
#include <thread>

using namespace cupool;
using namespace cupool::test;

TEST_CASE("checks keep a block's alignment, and the figures of the program's own requests") {
  const expected_faults faults;
  checked_rig machine;
  FOR_EVERY_POOL();
  const subject pool{which, with_checks()};
  const scoped_subject query{pool, "query", 2 * MiB};
  CUstream stream = machine.stream();
  for (const std::size_t alignment : {std::size_t{1}, 8 * KiB, 2 * MiB}) {
    void* const block = query.allocate(stream, 2 * MiB - 100, alignment);
    CHECK(reinterpret_cast<std::uintptr_t>(block) % std::max<std::size_t>(alignment, 512) == 0);
    CHECK(pool.inconsistency() == nothing);
    const std::vector<block_info> live = pool.pool().snapshot().outstanding();
    REQUIRE(live.size() == 1);
    CHECK(std::tuple{live[0].address, live[0].size, live[0].scope} == std::tuple{block, 2 * MiB, "query"});
    query.free(stream, block);
    CHECK(query.scope.live_bytes() + pool.statistics().live_bytes == 0);
  }
  CHECK(pool.statistics().peak_live_bytes == 2 * MiB);
  CHECK(pool.drains());
}

TEST_CASE("checks spoil no block that another stream was said to use, and make no stream wait for that") {
  const expected_faults faults;
  checked_rig machine;
  const scoped_setting quarantine{"CUPOOL_QUARANTINE_SIZE", GENERATE("0", "1GiB")};
  const subject pool = cached_device_pool(with_checks());
  CUstream owner = machine.stream(), other = machine.stream();
  const bool frees_on_owner = GENERATE(true, false);
  CUstream freeing = frees_on_owner ? owner : other, reader = frees_on_owner ? other : owner;
  void* const block = pool.allocate(owner, KiB);
  machine.write(owner, block, KiB, 1);
  machine.wait(other, owner);
  machine.block(reader);
  const bool at_once = GENERATE(true, false);
  if (!at_once) pool.record_stream(block, reader);
  if (at_once) machine.expect(reader, block, KiB, 1), pool.record_use(block, reader);
  if (!at_once) machine.expect(reader, block, KiB, 1);
  pool.free(freeing, block);
  for (int i = 0; i < 4; ++i) pool.free(freeing, pool.allocate(freeing, KiB));
  machine.synchronize(freeing);
  CHECK(machine.is_busy(reader));
  machine.unblock();
  CHECK(pool.pool().check());
}

TEST_CASE("an unused block may be freed on a stream that has not waited for it, which does not wait now") {
  const expected_faults faults;
  checked_rig machine;
  const scoped_setting quarantine{"CUPOOL_QUARANTINE_SIZE", "0"};
  const subject pool = cached_device_pool(with_checks());
  CUstream owner = machine.stream(), other = machine.stream();
  CUstream freeing = GENERATE(true, false) ? other : cpu;
  void* const earlier = pool.allocate(owner, KiB);
  machine.write(owner, earlier, KiB, 1);
  machine.block(owner);
  machine.expect(owner, earlier, KiB, 1);
  pool.free(owner, earlier);
  void* const unused = pool.allocate(owner, KiB);
  CHECK(unused == earlier);
  pool.free(freeing, unused);
  for (int i = 0; i < 4; ++i) {
    void* const next = pool.allocate(other, KiB);
    machine.write(other, next, KiB, 2);
    pool.free(other, next);
  }
  machine.synchronize(other);
  CHECK(machine.is_busy(owner));
  machine.unblock();
  CHECK(pool.pool().check());
}

TEST_CASE("the quarantine gives way to a limit, to a trim and to a lower limit") {
  const expected_faults faults;
  checked_rig machine;
  const subject pool = cached_pool_on(GENERATE(backing::driver_pool, backing::pages, backing::plain),
                                      with_checks(capped_at(128 * MiB)));
  CUstream stream = machine.stream(), other = machine.stream();
  for (int i = 0; i < 20; ++i) {
    CUstream on = i % 3 == 0 ? other : stream;
    void* const block = pool.allocate(on, i % 5 == 0 ? 128 * MiB : 50 * MiB);
    machine.write(on, block, 50 * MiB, 1);
    CHECK(pool.statistics().reserved_bytes <= 160 * MiB);
    pool.free(on, block);
  }
  CHECK_THROWS_SAYING(pool.allocate(stream, 128 * MiB + 1), out_of_memory, "with 0 B live");
  pool.free(stream, pool.allocate(stream, 100 * MiB));
  CHECK(machine.faults() == nothing);
  if (!pool.is_plain()) {
    SECTION("try_trim_to") {
      CHECK(machine.eventually([&] { return pool.pool().try_trim_to(0) == 0; }));
    }
    SECTION("set_max_pool_size") {
      pool.pool().set_max_pool_size(32 * MiB);
      CHECK(machine.eventually([&] { return pool.statistics().reserved_bytes <= 64 * MiB; }));
    }
  }
  CHECK(pool.drains());
}

TEST_CASE("under a limit, a stream that is behind gets its own quarantined memory with no wait") {
  const expected_faults faults;
  checked_rig machine;
  const subject pool = cached_device_pool(with_checks(capped_at(128 * MiB)));
  CUstream stream = machine.stream();
  machine.block(stream);
  for (int i = 0; i < 10; ++i) {
    void* const block = pool.try_allocate(stream, 100 * MiB);
    REQUIRE(block != nullptr);
    pool.free(stream, block);
  }
  CHECK(machine.is_busy(stream));
  machine.unblock();
}

TEST_CASE("checks add nothing to a graph, and break no capture") {
  const expected_faults faults;
  checked_rig machine;
  const subject pool = cached_device_pool(with_checks());
  CUstream stream = machine.stream(), eager = machine.stream();
  machine.busy(eager, 10);
  void* const older = pool.allocate(eager, KiB);
  machine.begin_capture(stream);
  void *const scratch = pool.allocate(stream, KiB), *const result = pool.allocate(stream, KiB);
  machine.write(stream, scratch, KiB, 3);
  machine.copy(stream, result, scratch, KiB, 3);
  pool.free(stream, scratch);
  pool.free(stream, older);
  pool.free(eager, pool.allocate(eager, KiB));
  pool.free(cpu, pool.allocate(cpu, KiB));
  CHECK(pool.pool().check());
  const rig::graph graph = machine.end_capture(stream);
  REQUIRE(graph.handle != nullptr);
  const rig::graph executable = machine.instantiate(graph);
  machine.launch(executable, stream);
  machine.expect(stream, result, KiB, 3);
  pool.free(stream, result);
  CHECK(pool.pool().check());
  machine.destroy(executable);
  machine.destroy(graph);
  CHECK(machine.eventually([&] { return pool.drains(); }));
}

TEST_CASE(
    "checks work in a green context and in a host function, and leave another context's streams alone") {
  if (detail::under_compute_sanitizer()) SKIP("the tool stops at the overrun of a block that has no guard");
  const expected_faults faults;
  checked_rig machine;
  const subject pool{{kind::device, true, backing::driver_pool}, with_checks()};
  const auto which = GENERATE(rig::context_kind::green, rig::context_kind::regular);
  CUcontext context = machine.enter_new_context(which);
  CUstream stream = machine.stream();
  void* const block = pool.allocate(stream, 100);
  machine.write(stream, block, 101, 1);
  pool.free(stream, block);
  machine.synchronize(stream);
  machine.destroy(stream);
  machine.adopt_thread();
  machine.destroy(context);
  CHECK(pool.pool().check() == (which == rig::context_kind::regular));
  CHECK(faults.take().size() == (which == rig::context_kind::green ? 1 : 0));

  stream = machine.stream();
  void* const last = pool.allocate(stream, 100);
  machine.write(stream, last, 101, 1);
  machine.host_function(stream, [&] { pool.free(cpu, last); });
  CHECK(faults.found_by_check(pool).pointer == last);
  CHECK(pool.drains());
}

TEST_CASE("threads that share a checked pool, its streams and its checks keep their data") {
  const expected_faults faults;
  checked_rig machine;
  const scoped_setting quarantine{"CUPOOL_QUARANTINE_SIZE", "16MiB"};
  const subject pool = cached_device_pool(with_checks());
  CUstream common = machine.stream();
  const auto work = [&](std::uint8_t number) {
    machine.adopt_thread();
    CUstream own = machine.stream();
    for (std::size_t turn = 0; turn < 150; ++turn) {
      const std::size_t bytes = 1 + (turn * 7919 * number) % (turn % 4 == 0 ? 3 * MiB : 8 * KiB);
      CUstream first = turn % 3 == 0 ? common : own, last = turn % 5 == 0 ? common : own;
      void* const block = pool.allocate(first, bytes);
      machine.write(first, block, bytes, number);
      machine.wait(last, first);
      machine.expect(last, block, bytes, number);
      pool.free(last, block);
      if (turn % 50 == number) pool.pool().check();
      if (turn % 70 == number) pool.trim();
    }
  };
  std::vector<std::thread> threads;
  for (std::uint8_t number = 1; number <= 4; ++number) threads.emplace_back(work, number);
  for (std::thread& thread : threads) thread.join();
  CHECK(pool.pool().check());
  CHECK(pool.drains());
}

TEST_CASE("threads that keep within a limit between them never run out because of the quarantine") {
  const expected_faults faults;
  checked_rig machine;
  const subject pool = cached_pool_on(backing::driver_pool, with_checks(capped_at(160 * MiB)));
  std::atomic<int> refusals{0};
  const auto work = [&](std::size_t number) {
    machine.adopt_thread();
    CUstream own = machine.stream();
    for (std::size_t turn = 0; turn < 300; ++turn) {
      try {
        pool.free(own, pool.allocate(own, 30 * MiB - (turn * 4 + number) * KiB));
      } catch (const out_of_memory&) {
        ++refusals;
      }
    }
  };
  std::vector<std::thread> threads;
  threads.reserve(4);
  for (std::size_t number = 0; number < 4; ++number) threads.emplace_back(work, number);
  for (std::thread& thread : threads) thread.join();
  CHECK(refusals == 0);
}

TEST_CASE("a call that may not wait leaves a busy stream its own quarantined memory") {
  const expected_faults faults;
  checked_rig machine;
  const subject pool = cached_device_pool(with_checks(capped_at(256 * MiB)));
  CUstream busy = machine.stream(), other = machine.stream();
  void* const block = pool.allocate(busy, 200 * MiB);
  machine.block(busy);
  pool.free(busy, block);
  CHECK(pool.try_allocate(other, 200 * MiB) == nullptr);
  static_cast<void>(pool.pool().try_trim_to(0));
  pool.free(busy, pool.allocate(busy, 200 * MiB));
  CHECK(machine.is_busy(busy));
  machine.unblock();
}

TEST_CASE("a resized block that an unordered stream frees gets no report") {
  const expected_faults faults;
  checked_rig machine;
  const subject pool = cached_pool_on(backing::pages, with_checks());
  CUstream owner = machine.stream(), other = machine.stream();
  void* block = pool.allocate(owner, 8 * MiB);
  machine.write(owner, block, 8 * MiB, 1);
  machine.synchronize(owner);
  machine.busy(owner);
  REQUIRE(pool.resize(owner, block, 8 * MiB, 4 * MiB));
  pool.free(other, block);
  CHECK(pool.pool().check());
}
