// Stream order: no new owner touches memory before the work of the old one has ended.
#include <core/steps.hpp>
#include <optional>
#include <src/base/surroundings.hpp>
#include <thread>

using namespace cupool;
using namespace cupool::test;

TEST_CASE("a block keeps its dependency through every split, merge and move") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream a = new_or_busy_stream(gpu, pool);
  CUstream b = gpu.stream();
  void* const whole = pool.allocate(a, size);
  write_late(gpu, a, whole);
  pool.free(a, whole);
  pool.free(b, pool.allocate(a, size / 4));
  pool.free(b, pool.allocate(b, size / 2));
  check_new_owner(gpu, pool, gpu.stream());
}

TEST_CASE("a recycled stream handle does not inherit cached blocks") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream old = new_or_busy_stream(gpu, pool);
  void* const p = pool.allocate(old, size);
  write_late(gpu, old, p);
  pool.free(old, p);
  gpu.destroy(old);
  check_new_owner(gpu, pool, gpu.stream());
}

TEST_CASE("a free on a recycled handle is not covered by the old stream's fences") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream old = new_or_busy_stream(gpu, pool);
  CUstream witness = gpu.stream();  // Shows compute-sanitizer that the allocation came first.
  void* const p = pool.allocate(old, size);
  gpu.wait(witness, old);
  gpu.synchronize(old);
  gpu.destroy(old);
  CUstream recycled = gpu.stream();
  gpu.wait(recycled, witness);
  write_late(gpu, recycled, p);
  pool.free(recycled, p);
  check_new_owner(gpu, pool, gpu.stream());
}

TEST_CASE("a block freed on another stream waits for it, even if that stream is then destroyed") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream a = GENERATE(true, false) ? new_or_busy_stream(gpu, pool) : nullptr;
  CUstream b = gpu.stream();
  void* const p = pool.allocate(a, size);
  if (a != nullptr) gpu.wait(b, a);
  write_late(gpu, b, p);
  std::thread{[&] { pool.free(b, p); }}.join();
  gpu.destroy(b);
  check_new_owner(gpu, pool, a);
}

TEST_CASE("a thread can end while its per-thread stream still uses a freed block") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  std::thread{[&] {
    gpu.adopt_thread();
    void* const p = pool.allocate(CU_STREAM_PER_THREAD, size);
    write_late(gpu, CU_STREAM_PER_THREAD, p);
    pool.free(CU_STREAM_PER_THREAD, p);
  }}.join();
  check_new_owner(gpu, pool, gpu.stream());
}

TEST_CASE("a recorded stream reads the old data") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream a = new_or_busy_stream(gpu, pool);
  CUstream b = GENERATE(true, false) ? gpu.stream() : CU_STREAM_LEGACY;
  void* const p = pool.allocate(a, size);
  gpu.write(a, p, size, 1);
  gpu.wait(b, a);
  pool.record_stream(static_cast<char*>(p) + 100, b);
  gpu.busy(b);
  gpu.expect(b, p, size, 1);
  CHECK_THROWS_SAYING(pool.record_stream(p, CU_STREAM_PER_THREAD), std::invalid_argument,
                      "cudaStreamPerThread");
  pool.free(a, p);
  check_new_owner(gpu, pool, a);
}

TEST_CASE("an upload from a freed pinned block gets the original bytes") {
  checked_rig gpu;
  const subject pinned{{kind::pinned, GENERATE(true, false)}};
  const subject device{{kind::device, true}};
  CUstream stream = new_or_busy_stream(gpu, pinned);
  void* const target = device.allocate(stream, size);
  void* const source = pinned.allocate(GENERATE(true, false) ? stream : nullptr, size);
  gpu.synchronize(stream);
  gpu.write(cpu, source, size, 1);
  gpu.busy(stream);
  gpu.copy(stream, target, source, size, 1);
  pinned.free(stream, source);

  void* const next = pinned.allocate(cpu, size);
  gpu.write(cpu, next, size, 2);
  CHECK(gpu.faults() == nothing);
  pinned.free(cpu, next);
  device.free(stream, target);
}

TEST_CASE("a synchronous free does not drop the dependency that a block came with") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream stream = new_or_busy_stream(gpu, pool);
  void* const first = pool.allocate(stream, size);
  write_late(gpu, stream, first);
  pool.free(stream, first);
  pool.free(cpu, pool.allocate(stream, size));
  check_new_owner(gpu, pool, nullptr);
}

TEST_CASE("the legacy stream and each thread's default stream are told apart") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  std::thread{[&] {
    gpu.adopt_thread();
    pool.earn_allowance(CU_STREAM_PER_THREAD);
    void* const p = pool.allocate(CU_STREAM_PER_THREAD, size);
    write_late(gpu, CU_STREAM_PER_THREAD, p);
    pool.free(CU_STREAM_PER_THREAD, p);
  }}.join();
  check_new_owner(gpu, pool, GENERATE(true, false) ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY);
}

TEST_CASE("the null stream means what it meant in the file that made the resource") {
  checked_rig gpu;
  const device_memory_pool pool;
  const device_memory_resource here{pool};
  const device_memory_resource there = resource_from_per_thread_file(pool);
  CHECK(here == there);
  void* const legacy = here.allocate(cudaStream_t{}, size);
  gpu.block(CU_STREAM_PER_THREAD);
  void* const per_thread = there.allocate(cudaStream_t{}, 4 * size + 1);
  const std::vector<block_info> blocks = pool.snapshot().outstanding();
  REQUIRE(blocks.size() == 2);
  CHECK(blocks[0].stream == CU_STREAM_PER_THREAD);
  CHECK(blocks[1].stream == CU_STREAM_LEGACY);
  here.deallocate(cudaStream_t{}, legacy, size);
  there.deallocate(cudaStream_t{}, per_thread, 4 * size + 1);
}

TEST_CASE("neither a stream nor the host is made to wait for another stream's freed memory") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream blocked = gpu.stream();
  CUstream other = gpu.stream();
  pool.free(cpu, pool.allocate(cpu, 16 * MiB));
  void* const p = pool.allocate(blocked, 4 * MiB);
  gpu.block(blocked);
  pool.free(blocked, p);

  void* const q = pool.allocate(other, 4 * MiB);
  pool.free(cpu, pool.allocate(cpu, 4 * MiB));
  gpu.synchronize(other);
  CHECK(gpu.is_busy(blocked));
  CHECK(!overlap(p, q, 4 * MiB));
  pool.free(other, q);
}

TEST_CASE("streams that take turns reuse each other's memory") {
  checked_rig gpu;
  const subject pool{{kind::device, GENERATE(true, false)}};
  for (int turn = 0; turn < 4; ++turn) {
    CUstream stream = gpu.stream();
    std::vector<void*> blocks(256);
    for (void*& block : blocks) block = pool.allocate(stream, 8 * MiB);
    for (void* block : blocks) pool.free(stream, block);
    gpu.synchronize(stream);
  }
  CHECK(pool.statistics().peak_reserved_bytes < 3072 * MiB);
}

TEST_CASE("a pool can end while its freed memory is still in use") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  std::optional<subject> pool{which};
  CUstream stream = new_or_busy_stream(gpu, *pool);
  void* const p = pool->allocate(stream, size);
  gpu.write(stream, p, size, 1);
  gpu.busy(stream);
  gpu.expect(stream, p, size, 1);
  pool->free(stream, p);
  pool.reset();
  check_new_owner(gpu, subject{which}, gpu.stream());
  CHECK(no_pool_is_ending());
}

TEST_CASE("pools that end with work pending give back their address space") {
  checked_rig gpu;
  if (detail::under_compute_sanitizer()) SKIP("too slow under compute-sanitizer");
  for (int i = 0; i < 1000; ++i) {
    const subject pool{{kind::device, i % 2 == 0}};
    CUstream stream = gpu.stream();
    void* const p = pool.allocate(stream, size);
    gpu.busy(stream, 1);
    pool.free(stream, p);
    gpu.destroy(stream);
  }
  CHECK(subject{{kind::device, true}}.drains());
  CHECK(no_pool_is_ending());
}
