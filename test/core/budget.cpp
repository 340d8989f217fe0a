// What a pool gives back without being asked, what a trim leaves, and what graphs take.
#include <core/probe.hpp>
#include <core/steps.hpp>
#include <src/base/surroundings.hpp>

using namespace cupool;
using namespace cupool::test;

namespace {

/// Unlike `statistics`, this gives the pool no chance to tidy up first.
std::size_t reserved_now(const subject& pool) {
  return pool.pool().attribute(attributes::reserved_mem_current);
}

memory_pool_properties keeping_at_most(std::size_t bytes) {
  memory_pool_properties properties;
  properties.release_threshold = bytes;
  return properties;
}

}  // namespace

TEST_CASE("trim_to leaves at most its figure") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream stream = new_or_busy_stream(gpu, pool);
  std::vector<void*> small, large;
  for (int i = 0; i < 8; ++i) {
    small.push_back(pool.allocate(stream, MiB));
    large.push_back(pool.allocate(stream, 40 * MiB));
  }
  gpu.busy(stream, 10);
  for (const std::vector<void*>* blocks : {&large, &small}) {
    for (void* block : *blocks) pool.free(stream, block);
  }
  for (const std::size_t keep : {100 * MiB, 64 * MiB, MiB}) {
    pool.trim(keep);
    CHECK(reserved_now(pool) <= keep);
    CHECK(reserved_now(pool) + (pool.is_plain() ? 64 : 32) * MiB > keep);
  }
}

TEST_CASE("trim_to gives up the idle segments that keep a chunk each") {
  checked_rig gpu;
  const subject pool = cached_pool_on(backing::driver_pool);
  std::vector<void*> small, large;
  for (int i = 0; i < 16; ++i) {
    small.push_back(pool.allocate(cpu, MiB));
    large.push_back(pool.allocate(cpu, 31 * MiB));
  }
  for (void* block : large) pool.free(cpu, block);
  pool.trim();
  for (void* block : small) pool.free(cpu, block);
  REQUIRE(reserved_now(pool) > 100 * MiB);
  pool.trim(100 * MiB);
  CHECK(reserved_now(pool) <= 100 * MiB);
}

TEST_CASE("a trim that the driver's own free memory satisfies waits for nothing, and keeps the cache") {
  checked_rig gpu;
  const subject pool = cached_device_pool();
  CUstream blocked = gpu.stream();
  CUstream stream = gpu.stream();
  pool.earn_allowance(blocked);
  pool.free(stream, pool.allocate(stream, 256 * MiB));
  gpu.synchronize(stream);
  gpu.block(blocked);
  pool.trim(64 * MiB);
  CAPTURE(pool.has_pages());
  CHECK(gpu.is_busy(blocked));
  CHECK(reserved_now(pool) <= 64 * MiB);
  CHECK(pool.statistics().cached_bytes != 0);
}

TEST_CASE("memory above the release threshold goes back with no later call") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  if (which.backing == backing::plain) return;  // plain.cpp has its rule.
  const std::size_t threshold = GENERATE(0U, 32 * MiB);
  const bool at_creation = GENERATE(true, false);
  const subject pool{which, keeping_at_most(at_creation ? threshold : SIZE_MAX)};
  CUstream stream = gpu.stream();
  CUstream freeing = GENERATE(true, false) ? stream : gpu.stream();
  gpu.busy(stream, 25);
  std::vector<void*> blocks(40);
  for (std::size_t i = 0; i < blocks.size(); ++i)
    blocks[i] = pool.allocate(stream, i < 20 ? 256 * KiB : 8 * MiB);
  if (!at_creation) pool.pool().set_attribute(attributes::release_threshold, threshold);
  gpu.wait(freeing, stream);
  for (void* block : blocks) pool.free(freeing, block);
  gpu.synchronize(freeing);
  CAPTURE(at_creation, freeing == stream);
  if (detail::under_compute_sanitizer() && freeing != stream) {
    // The tool's exception: such blocks are held until a later call.
    CHECK(pool.statistics().cached_bytes <= threshold);
  } else {
    CHECK(reserved_now(pool) <= threshold + (threshold != 0 ? 32 * MiB : 0));
  }
}

TEST_CASE("a synchronous free above the release threshold goes back at once") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  if (which.backing == backing::plain) return;  // plain.cpp has its rule.
  const std::size_t threshold = GENERATE(0U, 32 * MiB);
  const subject pool{which, keeping_at_most(threshold)};
  std::vector<void*> blocks(20);
  for (void*& block : blocks) block = pool.allocate(cpu, 8 * MiB);
  for (void* block : blocks) pool.free(cpu, block);
  CHECK(reserved_now(pool) <= threshold);
}

TEST_CASE("a large block that is freed unused on an unordered stream still waits for its earlier owner") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  constexpr std::size_t bytes = 96 * MiB;
  const subject pool{which};
  CUstream first = gpu.stream();
  CUstream second = gpu.stream();
  void* const used = pool.allocate(first, bytes);
  write_late(gpu, first, used);
  pool.free(first, used);
  pool.free(second, pool.allocate(first, bytes));

  void* const next = pool.allocate(second, bytes);
  // Under the tool and without the driver's pool, the block is held until the work of both streams has ended.
  if (!detail::under_compute_sanitizer() && pool.has_driver_pool()) CHECK(next == used);
  gpu.write(second, next, size, 7);
  CHECK(gpu.faults() == nothing);
  gpu.expect(second, next, size, 7);
  pool.free(second, next);
}

TEST_CASE("a free on another stream does not put it behind work that came after the allocation") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  if (detail::under_compute_sanitizer()) SKIP("the tool runs one kernel at a time");
  const subject pool{which};
  CUstream first = gpu.stream();
  CUstream second = gpu.stream();
  gpu.busy(first, 50);
  std::vector<void*> blocks(20);
  for (void*& block : blocks) block = pool.allocate(first, 8 * MiB);
  gpu.wait(second, first);
  gpu.block(first);
  for (int i = 0; i < 40; ++i) pool.free(first, pool.allocate(first, 256));
  for (void* block : blocks) pool.free(second, block);
  gpu.synchronize(second);
  CHECK(gpu.is_busy(first));
  if (pool.has_driver_pool()) CHECK(pool.statistics().cached_bytes <= 48 * MiB);
}

TEST_CASE("a segment whose neighbours wait for other streams does not go back with the last free") {
  checked_rig gpu;
  const subject pool = cached_device_pool();
  CUstream owner = gpu.stream();
  CUstream slow = GENERATE(true, false) ? owner : gpu.stream();
  CUstream last = gpu.stream();
  void* const early = pool.allocate(owner, KiB);
  void* const late = pool.allocate(owner, KiB);
  gpu.synchronize(owner);
  write_late(gpu, slow, early, KiB);
  pool.free(slow, early);
  pool.pool().set_attribute(attributes::release_threshold, 0);
  pool.free(last, late);
  check_new_owner(gpu, pool, last, KiB);
}

TEST_CASE("a block that fits the budget is freed on another stream without any wait") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  if (detail::under_compute_sanitizer()) SKIP("the tool runs one kernel at a time");
  const subject pool{which};
  CUstream first = gpu.stream();
  CUstream second = gpu.stream();
  gpu.block(first);
  pool.free(second, pool.allocate(first, 16 * MiB));
  gpu.synchronize(second);
  CHECK(gpu.is_busy(first));
}

TEST_CASE("memory passes between the synchronous calls and a stream, whatever the sizes") {
  checked_rig gpu;
  const subject pool = cached_device_pool();
  constexpr std::size_t total = 1024 * MiB;
  const auto fill_and_free = [&](CUstream on, std::size_t bytes) {
    std::vector<void*> blocks(total / bytes);
    for (void*& block : blocks) block = pool.allocate(on, bytes);
    for (void* block : blocks) pool.free(on, block);
    if (on != cpu) gpu.synchronize(on);
  };
  CUstream stream = gpu.stream();
  const std::size_t first = GENERATE(512 * KiB, 16 * MiB, 256 * MiB);
  const std::size_t second = GENERATE(256 * KiB, 16 * MiB, 128 * MiB);
  fill_and_free(cpu, first);
  fill_and_free(GENERATE(true, false) ? stream : cpu, second);
  fill_and_free(cpu, first);
  CAPTURE(first, second);
  CHECK(pool.statistics().peak_reserved_bytes <= total + total / 10 + 128 * MiB);
}

TEST_CASE("a large size is cached once it recurs, and never split") {
  checked_rig gpu;
  const subject pool = cached_pool_on(backing::driver_pool);
  CUstream stream = gpu.stream();
  pool.free(stream, pool.allocate(stream, 16 * MiB));
  CHECK(pool.statistics().cached_bytes == 0);
  pool.free(stream, pool.allocate(stream, 16 * MiB));
  const std::uint64_t calls = pool.statistics().driver_calls;
  pool.free(stream, pool.allocate(stream, 16 * MiB));
  CHECK(pool.statistics().driver_calls == calls);

  void* const smaller = pool.allocate(stream, 2 * MiB);
  for (const segment_info& segment : pool.pool().snapshot().segments) CHECK(segment.blocks.size() == 1);
  pool.free(stream, smaller);
}

TEST_CASE("a buffer that grows in one capture takes a few times its last size") {
  checked_rig gpu;
  const subject pool{{kind::device, GENERATE(true, false)}};
  const std::size_t step = GENERATE(MiB, 3 * MiB / 2, 20 * KiB);
  CUstream stream = gpu.stream();
  gpu.begin_capture(stream);
  void* buffer = nullptr;
  for (std::size_t bytes = step; bytes <= 200 * step; bytes += step) {
    void* const larger = pool.allocate(stream, bytes);
    gpu.write(stream, larger, 1, 1);
    pool.free(stream, std::exchange(buffer, larger));
  }
  const rig::graph executable = finish(gpu, stream);
  gpu.launch(executable, stream);
  const pool_statistics now = pool.statistics();
  CHECK(now.live_bytes + now.cached_bytes <= (step == MiB ? 1200 * MiB : 7 * 200 * step + 16 * MiB));
  pool.free(stream, buffer);
  gpu.destroy(executable);
}

TEST_CASE("many tiny graphs take little") {
  checked_rig gpu;
  const subject pool{{kind::device, true}};
  CUstream stream = gpu.stream();
  std::vector<rig::graph> graphs(2000);
  for (rig::graph& graph : graphs) {
    gpu.begin_capture(stream);
    pool.free(stream, pool.allocate(stream, KiB));
    graph = gpu.end_capture(stream);
  }
  CHECK(pool.statistics().peak_reserved_bytes == 32 * MiB);
  for (const rig::graph graph : graphs) gpu.destroy(graph);
}

TEST_CASE("a capture is served while idle streams have used the whole pool") {
  checked_rig gpu;
  const subject pool = cached_device_pool(capped_at(1024 * MiB));
  const std::size_t bytes = GENERATE(64 * MiB, 16 * MiB, MiB);
  for (int i = 0; i < 16; ++i) {
    CUstream stream = gpu.stream();
    std::vector<void*> blocks(64 * MiB / bytes);
    for (std::size_t round = 0; round < 200 / blocks.size(); ++round) {
      for (void*& block : blocks) block = pool.allocate(stream, bytes);
      for (void* block : blocks) pool.free(stream, block);
    }
  }
  CHECK(gpu.faults() == nothing);
  CUstream stream = gpu.stream();
  gpu.begin_capture(stream);
  CHECK_NOTHROW(pool.free(stream, pool.allocate(stream, 768 * MiB)));
  gpu.destroy(finish(gpu, stream));
}

TEST_CASE("short-lived streams that only free leave no heaps behind") {
  checked_rig gpu;
  const subject pool = cached_device_pool();
  CUstream owner = gpu.stream();
  std::vector<void*> blocks(5000);
  for (void*& block : blocks) block = pool.allocate(owner, 256);
  for (void* block : blocks) {
    CUstream brief = gpu.stream();
    pool.free(brief, block);
    gpu.synchronize(brief);
    gpu.destroy(brief);
  }
  const std::size_t heaps = inside(pool, [](auto& cache) CUPOOL_LOCKED { return cache.heaps.all().size(); });
  CHECK(heaps <= detail::most_stream_heaps + 32);
}
