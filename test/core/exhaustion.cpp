// Limits: what a full pool reclaims, what it waits for, and how it fails.
#include <atomic>
#include <core/fixture.hpp>
#include <thread>

using namespace cupool;
using namespace cupool::test;

namespace {

constexpr std::size_t cap = 64 * MiB;

std::size_t held_bytes(const subject& pool) {
  const pool_statistics now = pool.statistics();
  return now.live_bytes + now.cached_bytes;
}

}  // namespace

TEST_CASE("a capped pool freed behind slow kernels on several streams serves one large block") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const bool busy_heaps = GENERATE(false, true);
  const subject pool{which, capped_at(cap)};
  for (int i = 0; i < 4; ++i) {
    CUstream stream = gpu.stream();
    if (busy_heaps) pool.earn_allowance(stream);
    std::vector<void*> blocks(12);
    for (void*& block : blocks) block = pool.allocate(stream, MiB);
    gpu.busy(stream);
    for (void* block : blocks) {
      gpu.write(stream, block, MiB, 1);
      pool.free(stream, block);
    }
    CHECK(held_bytes(pool) <= cap);
    if (i == 2) gpu.destroy(stream);
  }
  CUstream stream = gpu.stream();
  void* const all = pool.allocate(GENERATE(true, false) ? stream : nullptr, cap);
  gpu.write(stream, all, cap, 2);
  CHECK(gpu.faults() == nothing);
  gpu.expect(stream, all, cap, 2);
  pool.free(stream, all);
  CHECK(pool.drains());
}

TEST_CASE("a block held for a recorded stream is reclaimed before out-of-memory") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which, capped_at(cap)};
  CUstream a = gpu.stream();
  CUstream b = gpu.stream();
  void* const p = pool.allocate(a, cap);
  gpu.write(a, p, MiB, 1);
  gpu.wait(b, a);
  gpu.busy(b);
  gpu.expect(b, p, MiB, 1);
  pool.record_stream(p, b);
  pool.free(a, p);
  void* const q = pool.allocate(a, cap);
  gpu.write(a, q, MiB, 2);
  pool.free(a, q);
  CHECK(pool.drains());
}

TEST_CASE("a full pool waits for the nearest memory and not for unrelated work") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which, capped_at(cap)};
  CUstream blocked = gpu.stream();
  CUstream soon = gpu.stream();
  CUstream stream = gpu.stream();
  void* const far = pool.allocate(blocked, cap / 2);
  void* const near = pool.allocate(soon, cap / 2);
  gpu.block(blocked);
  pool.free(blocked, far);
  gpu.busy(soon);
  pool.free(soon, near);
  pool.free(stream, pool.allocate(stream, cap / 2));
  CHECK(gpu.is_busy(blocked));
}

TEST_CASE("a thread that waits for memory holds up no other") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which, capped_at(cap)};
  CUstream blocked = gpu.stream();
  CUstream waiting = gpu.stream();
  void* const p = pool.allocate(blocked, cap / 2);
  void* const q = pool.allocate(cpu, cap / 2 - MiB);
  gpu.block(blocked);
  pool.free(blocked, p);

  std::atomic<bool> started{false};
  std::thread waiter{[&] {
    started = true;
    pool.free(waiting, pool.allocate(waiting, cap / 4));
  }};
  while (!started) std::this_thread::yield();
  std::this_thread::sleep_for(std::chrono::milliseconds{2});
  pool.free(cpu, q);
  waiter.join();
  CHECK(gpu.is_busy(blocked));
}

TEST_CASE("gaps in another stream's segments are used before out-of-memory") {
  checked_rig gpu;
  const subject pool = cached_device_pool(capped_at(cap));
  CUstream a = gpu.stream();
  CUstream b = gpu.stream();
  pool.earn_allowance(a);
  std::vector<void*> blocks(64);
  for (void*& block : blocks) block = pool.allocate(a, MiB);
  gpu.busy(a);
  for (std::size_t i = 0; i < blocks.size(); i += 2) {
    gpu.write(a, blocks[i], MiB, 1);
    pool.free(a, blocks[i]);
  }
  for (std::size_t i = 0; i < blocks.size(); i += 2) gpu.write(b, blocks[i] = pool.allocate(b, MiB), MiB, 2);
  CHECK(gpu.faults() == nothing);
  for (std::size_t i = 0; i < blocks.size(); i += 2) gpu.expect(b, blocks[i], MiB, 2);
  for (void* block : blocks) pool.free(b, block);
  CHECK(pool.drains());
}

TEST_CASE("out-of-memory gives the sizes, and the pool goes on") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which, capped_at(40 * MiB)};
  CUstream stream = gpu.stream();
  void* const p = pool.allocate(stream, 32 * MiB);
  try {
    (void)pool.allocate(stream, 9 * MiB);
    FAIL("the cap was passed");
  } catch (const out_of_memory& error) {
    CHECK(error.requested_bytes() == 9 * MiB);
    CHECK(error.live_bytes() == 32 * MiB);
    CHECK(error.cached_bytes() == 0);
    CHECK(error.reserved_bytes() >= 32 * MiB);
    CHECK_THAT(error.what(),
               Catch::Matchers::ContainsSubstring("requested 9.0 MiB with 32.0 MiB live, 0 B cached"));
    CHECK_THAT(error.what(), Catch::Matchers::EndsWith("Free some blocks, or raise max_pool_size."));
  }
  pool.free(stream, pool.allocate(stream, 8 * MiB));
  pool.free(stream, p);
  CHECK(pool.drains());
}

TEST_CASE("out-of-memory names the largest gap, and says that the gaps are to blame") {
  checked_rig gpu;
  const subject pool = cached_device_pool(capped_at(4 * MiB));
  std::vector<void*> blocks(1024);
  for (void*& block : blocks) block = pool.allocate(cpu, 4 * KiB);
  for (std::size_t i = 0; i < blocks.size(); i += 2) pool.free(cpu, std::exchange(blocks[i], nullptr));
  try {
    (void)pool.allocate(cpu, MiB);
    FAIL("the cap was passed");
  } catch (const out_of_memory& error) {
    CHECK(error.largest_free_bytes() == 4 * KiB);
    CHECK_THAT(error.what(),
               Catch::Matchers::ContainsSubstring("largest free block in the cache is 4.0 KiB"));
    CHECK_THAT(error.what(), Catch::Matchers::EndsWith("a pool of their own."));
  }
  for (void* block : blocks) pool.free(cpu, block);
}

TEST_CASE("more than the device has is out-of-memory") {
  checked_rig gpu;
  const subject pool{{kind::device, GENERATE(true, false)}};
  CUstream stream = gpu.stream();
  CHECK_THROWS_SAYING(pool.allocate(stream, std::size_t{1} << 42), out_of_memory, "The machine has no more");
  pool.free(stream, pool.allocate(stream, MiB));
}

TEST_CASE("the out-of-memory handler can free memory and ask for a retry") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which, capped_at(cap)};
  CUstream stream = gpu.stream();
  std::vector<void*> spare{pool.allocate(stream, cap / 2), pool.allocate(stream, cap / 2)};
  int calls = 0;
  pool.pool().set_out_of_memory_handler([&](const out_of_memory& error) {
    ++calls;
    CHECK_THROWS_AS(pool.allocate(stream, error.requested_bytes()), out_of_memory);
    if (spare.empty()) return false;
    pool.free(stream, spare.back());
    spare.pop_back();
    return true;
  });
  void* const all = pool.allocate(stream, cap);
  CHECK(calls == 2);
  CHECK_THROWS_AS(pool.allocate(stream, 1), out_of_memory);
  CHECK(calls == 3);
  pool.free(stream, all);
}

TEST_CASE("one pool's handler can spill into another pool, whose own handler runs") {
  checked_rig gpu;
  const subject device{{kind::device, true}, capped_at(8 * MiB)};
  const subject host{{kind::pinned, true}, capped_at(8 * MiB)};
  void* on_device = device.allocate(cpu, 8 * MiB);
  void* on_host = host.allocate(cpu, 8 * MiB);
  int device_calls = 0;
  host.pool().set_out_of_memory_handler([&](const out_of_memory&) {
    CHECK_THROWS_AS(device.allocate(cpu, 1), out_of_memory);
    return host.free(cpu, on_host), true;
  });
  device.pool().set_out_of_memory_handler([&](const out_of_memory&) {
    if (++device_calls == 1) throw std::range_error{"a handler that throws is called again next time"};
    on_host = host.allocate(cpu, 8 * MiB);
    return device.free(cpu, on_device), true;
  });
  CHECK_THROWS_AS(device.allocate(cpu, 8 * MiB), std::range_error);
  on_device = device.allocate(cpu, 8 * MiB);
  CHECK(device_calls == 2);
  device.free(cpu, on_device);
  host.free(cpu, on_host);
}

TEST_CASE("a block can fill a limit that is no multiple of the blocks' spacing") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which, capped_at(MiB + 256)};
  pool.free(cpu, pool.allocate(cpu, MiB + 256));
  CHECK(pool.drains());
}

TEST_CASE("running out of memory in a capture does not break it") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which, capped_at(cap)};
  CUstream other = gpu.stream();
  CUstream stream = gpu.stream();
  pool.earn_allowance(other);
  void* const pending = pool.allocate(other, cap / 2);
  gpu.busy(other);
  pool.free(other, pending);
  pool.earn_allowance(other);

  gpu.begin_capture(stream);
  pool.free(stream, pool.allocate(stream, cap / 2));
  CHECK_THROWS_AS(pool.allocate(stream, cap), out_of_memory);
  const rig::graph captured = gpu.end_capture(stream);
  REQUIRE(captured.handle != nullptr);
  gpu.destroy(captured);
  pool.free(stream, pool.allocate(stream, cap));
}

TEST_CASE("a finite release threshold bounds the cache") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  if (which.backing == backing::plain) return;  // plain.cpp has its rule.
  constexpr std::size_t threshold = 32 * MiB;
  const bool at_creation = GENERATE(true, false);
  memory_pool_properties properties;
  if (at_creation) properties.release_threshold = threshold;
  const subject pool{which, properties};
  CUstream stream = gpu.stream();
  pool.earn_allowance(stream);
  std::vector<void*> blocks(40);
  for (void*& block : blocks) block = pool.allocate(stream, 3 * MiB);
  if (!at_creation) pool.pool().set_attribute(attributes::release_threshold, threshold);
  for (void* block : blocks) pool.free(stream, block);
  gpu.synchronize(stream);
  CHECK(pool.statistics().cached_bytes <= threshold);
  pool.free(stream, pool.allocate(stream, 3 * MiB));
  CHECK((pool.statistics().cached_bytes != 0) == pool.caches());
}
