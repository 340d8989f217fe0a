// A pool that gives its device memory back, and gets it again at the same addresses.
#include <core/marked_blocks.hpp>
#include <cupool/graph_group.hpp>
#include <src/driver/capture_gate.hpp>
#include <src/driver/plain_calls.hpp>
#include <src/driver/virtual_memory.hpp>
#include <thread>

using namespace cupool;
using namespace cupool::test;

namespace {

struct sleepy_pool {
  checked_rig gpu;
  const subject pool = cached_pool_on(backing::pages);
  const memory_pool_base& handle = pool.pool();
  CUstream stream = gpu.stream();
  marked_blocks blocks{gpu, pool, stream};

  sleepy_pool() {
    for (const std::size_t bytes : {4 * KiB, 700 * KiB, 3 * MiB, 300 * MiB, 512 * KiB}) blocks.add(bytes);
  }
};

}  // namespace

TEST_CASE_METHOD(sleepy_pool, "a sleep gives the card all its memory, and a wake brings back every byte") {
  const backups afterwards = GENERATE(backups::release, backups::keep);
  pool.free(stream, pool.allocate(stream, 100 * MiB));
  const std::size_t live = pool.statistics().live_bytes;
  for (int round = 0; round < 3; ++round) {
    blocks.add((round + 1) * 40 * MiB);
    const std::size_t before = detail::read_device_memory().free;
    handle.sleep();
    const pool_statistics now = pool.statistics();
    CHECK((handle.is_asleep() && now.reserved_bytes == 0 && now.cached_bytes == 0));
    CHECK((now.live_bytes > live && now.host_bytes == now.live_bytes));
    CHECK(gpu.eventually([&] { return detail::read_device_memory().free >= before + live; }));
    handle.wake(afterwards);
    CHECK((!handle.is_asleep() && pool.statistics().host_bytes == 0));
    CHECK(pool.statistics().reserved_bytes >= now.live_bytes);
    blocks.check();
  }
  blocks.clear();
  CHECK(pool.drains());
}

TEST_CASE_METHOD(sleepy_pool, "a sleep waits for work that the pool has never heard of") {
  CUstream other = gpu.stream();
  void* const block = pool.allocate(stream, 8 * MiB);
  gpu.synchronize(stream);
  write_late(gpu, other, block, 8 * MiB);
  handle.sleep();
  handle.wake();
  gpu.expect(stream, block, 8 * MiB, 0xee);
  pool.free(stream, block);
}

TEST_CASE_METHOD(sleepy_pool, "discarded blocks take no host memory, and are usable after the wake") {
  handle.sleep(contents::discard);
  CHECK((pool.statistics().host_bytes == 0 && pool.statistics().reserved_bytes == 0));
  handle.sleep();  // There is nothing left to keep.
  CHECK(pool.statistics().host_bytes == 0);
  handle.wake();
  handle.wake();
  blocks.fill();
  blocks.check();
}

TEST_CASE_METHOD(sleepy_pool, "a sleeping pool refuses every request, even one that would be a hit") {
  pool.earn_allowance(stream);
  const scoped_subject scoped{pool, "query"};
  void* block = pool.allocate(stream, 4 * MiB);
  handle.sleep();
  for (const subject* from : {&pool, static_cast<const subject*>(&scoped)}) {
    CHECK_THROWS_SAYING(from->allocate(stream, 256), std::invalid_argument, "the pool is asleep");
    CHECK_THROWS_SAYING(from->allocate(nullptr, 64 * MiB), std::invalid_argument, "wake it first");
    CHECK_THROWS_SAYING(from->try_allocate(stream, 256), std::invalid_argument, "asleep");
  }
  CHECK_THROWS_SAYING(pool.resize(stream, block, 4 * MiB, 8 * MiB), std::invalid_argument, "asleep");
  CHECK(pool.access().try_hit(stream, 256) == nullptr);
  CHECK(handle.snapshot().summary().rfind("asleep: ", 0) == 0);
  CHECK(handle.snapshot().outstanding().front().host_bytes == 300 * MiB);
  pool.free(stream, block);
  handle.wake();
  blocks.add(256);
  blocks.check();
}

TEST_CASE_METHOD(sleepy_pool, "a block that is freed during a sleep needs no room once the pool is trimmed") {
  blocks.add(200 * MiB);
  handle.sleep();
  const std::size_t before = pool.statistics().host_bytes;
  blocks.free_last();
  CHECK(pool.statistics().host_bytes == before - 200 * MiB);
  pool.trim();
  handle.wake();
  CHECK(pool.statistics().reserved_bytes < before - 150 * MiB);
  blocks.check();
}

TEST_CASE_METHOD(sleepy_pool, "a pool can end in its sleep, or with the backups that it has kept") {
  handle.sleep();
  if (GENERATE(false, true)) handle.wake(backups::keep);
  blocks.clear();
  CHECK(pool.drains());
}

TEST_CASE_METHOD(sleepy_pool, "graphs keep working after a wake, and their memory sleeps too") {
  const graph_group group{handle};
  const bool is_grouped = GENERATE(false, true);
  void* const input = pool.allocate(stream, 8 * MiB);
  gpu.write(stream, input, 8 * MiB, 77);
  std::vector<rig::graph> graphs;
  for (const std::size_t bytes : {24 * MiB, 16 * MiB}) {
    gpu.begin_capture(stream);
    if (is_grouped) group.join(stream);
    void* const scratch = pool.allocate(stream, bytes);
    gpu.write(stream, scratch, bytes, 5);
    gpu.copy(stream, scratch, input, 8 * MiB, 77);
    gpu.expect(stream, scratch, 8 * MiB, 77);
    pool.free(stream, scratch);
    graphs.push_back(finish(gpu, stream));
    gpu.launch(graphs.back(), stream);
  }
  pool.trim();
  const std::size_t reserved = pool.statistics().reserved_bytes;
  handle.sleep();
  CHECK(pool.statistics().reserved_bytes == 0);
  handle.wake();
  CHECK(pool.statistics().reserved_bytes == reserved);
  for (const rig::graph graph : graphs) gpu.launch(graph, stream);
  blocks.check();
  handle.sleep();
  for (const rig::graph graph : graphs) gpu.destroy(graph);
  pool.free(stream, input);
  blocks.clear();
  CHECK(gpu.eventually([&] { return pool.trim(), handle.snapshot().segments.empty(); }));
}

TEST_CASE_METHOD(sleepy_pool, "a wake without room leaves the pool asleep, and loses nothing") {
  handle.sleep();
  const std::uintptr_t ballast = detail::allocate_on_device(detail::read_device_memory().free - 200 * MiB);
  REQUIRE(ballast != 0);
  CHECK_THROWS_SAYING(handle.wake(), out_of_memory, "to wake takes");
  CHECK((handle.is_asleep() && pool.statistics().reserved_bytes == 0));
  detail::try_free_on_device(ballast);
  handle.wake();
  blocks.check();
}

TEST_CASE_METHOD(sleepy_pool, "a wake takes the idle memory of other pools") {
  handle.sleep();
  const subject other = cached_pool_on(backing::pages);
  const std::uintptr_t ballast = detail::allocate_on_device(detail::read_device_memory().free - 1024 * MiB);
  other.free(stream, other.allocate(stream, 850 * MiB));
  CHECK_NOTHROW(handle.wake());
  detail::try_free_on_device(ballast);
  blocks.check();
}

TEST_CASE_METHOD(sleepy_pool,
                 "a sleep during a capture is refused, and spares the capture if that can be seen") {
  constexpr int announced = 0, blocking = 1, unseen = 2;
  const int how = GENERATE(range(0, 3));
  CUstream capturing = gpu.stream(how == blocking);
  std::optional<detail::announced_capture> announcement;
  if (how == announced) announcement.emplace();
  gpu.begin_capture(capturing);
  CHECK_THROWS_SAYING(handle.sleep(), std::invalid_argument, "a graph capture is open");
  const rig::graph graph = gpu.end_capture(capturing);
  CHECK((graph.handle != nullptr) == (how != unseen));
  if (graph.handle != nullptr) gpu.destroy(graph);
  CHECK_FALSE(handle.is_asleep());
  blocks.add(256);
  blocks.check();
}

TEST_CASE_METHOD(sleepy_pool, "other threads can free and trim while a pool sleeps and wakes") {
  std::vector<void*> doomed(64);
  for (void*& block : doomed) block = pool.allocate(nullptr, 6 * MiB);
  std::thread other{[&] {
    gpu.adopt_thread();
    for (void* block : doomed) pool.free(nullptr, block), handle.try_trim_to(0);
  }};
  for (int round = 0; round < 4; ++round) handle.sleep(), handle.wake();
  other.join();
  blocks.check();
}

TEST_CASE("a pool that is not all on pages says why it cannot sleep") {
  checked_rig gpu;
  CUstream stream = gpu.stream();
  CHECK_THROWS_SAYING(subject({kind::device, true, backing::driver_pool}).pool().sleep(),
                      std::invalid_argument,
                      "only a pool on pages can, and this one's backing is driver_pool");
  CHECK_THROWS_SAYING(subject({kind::pinned, true}).pool().sleep(), std::invalid_argument,
                      "only a device pool");
  CHECK_NOTHROW(subject{on_plain}.pool().wake());

  memory_pool_properties properties;
  properties.release_threshold = 8 * MiB;
  const subject pool = cached_pool_on(backing::pages, properties);
  void* const beyond = pool.allocate(stream, 64 * MiB);
  CHECK_THROWS_SAYING(pool.pool().sleep(), std::invalid_argument, "beyond release_threshold");
  pool.free(stream, beyond);
  void* const dedicated = pool.access().allocate_dedicated(MiB);
  CHECK_THROWS_SAYING(pool.pool().sleep(), std::invalid_argument, "cupool::malloc");
  pool.access().free_dedicated_later(dedicated);
  pool.pool().sleep();
  CHECK(pool.statistics().reserved_bytes == 0);
  CHECK_THROWS_SAYING(pool.access().allocate_dedicated(MiB), std::invalid_argument, "asleep");
}
