// Telling the pool of a block's other users, and freeing where CUDA cannot be called.
#include <core/steps.hpp>
#include <random>
#include <thread>

using namespace cupool;
using namespace cupool::test;

TEST_CASE("a recorded use reads the old data, though its stream is gone by the free") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream owner = new_or_busy_stream(gpu, pool);
  void* const p = pool.allocate(owner, size);
  gpu.write(owner, p, size, 1);
  const bool per_thread = GENERATE(false, true);
  std::thread{[&] {
    gpu.adopt_thread();
    CUstream reader = per_thread ? CU_STREAM_PER_THREAD : gpu.stream();
    gpu.wait(reader, owner);
    gpu.busy(reader);
    gpu.expect(reader, p, size, 1);
    pool.record_use(static_cast<char*>(p) + size - 1, reader);
    if (!per_thread) gpu.destroy(reader);
  }}.join();
  pool.free(owner, p);
  check_new_owner(gpu, pool, owner);
}

TEST_CASE("a use of a block's own stream is recorded for a free on another") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream owner = new_or_busy_stream(gpu, pool);
  void* const p = pool.allocate(owner, size);
  gpu.synchronize(owner);
  write_late(gpu, owner, p);
  pool.record_use(p, owner);
  pool.free(cpu, p);
  check_new_owner(gpu, pool, gpu.stream());
}

TEST_CASE("neither reuse nor a trim waits for more than a recorded use needs") {
  checked_rig gpu;
  const subject pool = cached_device_pool(capped_at(8 * MiB));
  CUstream owner = gpu.stream();
  CUstream reader = gpu.stream();
  void* const p = pool.allocate(owner, 6 * MiB);
  void* const kept = pool.allocate(owner, MiB);
  pool.record_use(p, reader);
  gpu.block(reader);
  pool.record_use(kept, reader);
  pool.free(owner, p);
  pool.free(owner, pool.allocate(owner, 6 * MiB));
  pool.trim();
  CHECK(gpu.is_busy(reader));
  pool.free(owner, kept);
}

TEST_CASE("a use that is recorded in a capture lasts as long as the graph") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream stream = gpu.stream();
  void* const p = pool.allocate(cpu, size);
  gpu.begin_capture(stream);
  gpu.write(stream, p, size, 1);
  GENERATE(true, false) ? pool.record_use(p, stream) : pool.record_stream(p, stream);
  pool.free(cpu, p);
  const rig::graph executable = finish(gpu, stream);
  CHECK(!pool.drains());
  gpu.launch(executable, stream);
  gpu.destroy(executable);
  CHECK(gpu.eventually([&] { return pool.drains(); }));
}

TEST_CASE("frees after record_use leave another thread's captures on that stream intact") {
  checked_rig gpu;
  const subject pool{{kind::device, true}};
  CUstream owner = gpu.stream();
  CUstream recorded = gpu.stream();
  std::vector<void*> blocks(2000);
  for (void*& block : blocks) pool.record_use(block = pool.allocate(owner, 256), recorded);
  std::atomic<bool> done{false};
  std::thread freeing{[&] {
    for (void* block : blocks) pool.free(owner, block);
    done = true;
  }};
  int broken = 0;
  while (!done) {
    gpu.begin_capture(recorded, false);
    const rig::graph captured = gpu.end_capture(recorded);
    captured.handle != nullptr ? gpu.destroy(captured) : void(++broken);
  }
  freeing.join();
  CHECK(broken == 0);
  CHECK(pool.drains());
}

TEST_CASE("any byte of a live block names it, and no other byte does, however many blocks there are") {
  checked_rig gpu;
  const subject pool = cached_device_pool();
  CUstream stream = gpu.stream();
  pool.free(cpu, pool.allocate(cpu, 64 * MiB));
  std::mt19937 random;
  std::vector<std::pair<char*, std::size_t>> live;
  const auto names_a_block = [&](const char* pointer) {
    try {
      return pool.record_use(pointer, stream), true;
    } catch (const std::invalid_argument&) {
      return false;
    }
  };
  for (int round = 0; round < 4; ++round) {
    while (live.size() < 600) {
      const std::size_t bytes = 256 * (1 + random() % (random() % 50 == 0 ? 2000 : 6));
      live.emplace_back(static_cast<char*>(pool.allocate(cpu, bytes)), bytes);
    }
    std::shuffle(live.begin(), live.end(), random);
    const std::vector freed(live.begin() + 300, live.end());
    live.resize(300);
    for (const auto& [start, bytes] : freed) pool.free(cpu, start);

    int wrong = 0;
    for (const auto& [start, bytes] : freed) wrong += names_a_block(start + random() % bytes);
    for (const auto& [start, bytes] : live) {
      wrong += !names_a_block(start + random() % bytes) + !names_a_block(start + bytes - 1);
      wrong += bytes % 512 != 0 && names_a_block(start + bytes);
    }
    CHECK(wrong == 0);
    gpu.synchronize(stream);
    CHECK(pool.inconsistency() == nothing);
  }
  for (const auto& [start, bytes] : live) pool.free(cpu, start);
  CHECK(pool.drains());
}

TEST_CASE("a free on a stream from a host function is reported with advice, and its block is not lost") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream stream = gpu.stream();
  void* const p = pool.allocate(stream, size);
  const recorded_invalid_frees reported;
  gpu.host_function(stream, [&] { pool.free(stream, p); });
  CHECK(recorded_invalid_frees::pointers == std::vector{p});
  CHECK_THAT(recorded_invalid_frees::last_reason, Catch::Matchers::ContainsSubstring("use deallocate_sync"));
  CHECK(pool.drains());
}

TEST_CASE("a synchronous free from a host function comes back with no trim") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream stream = gpu.stream();
  void* const p = pool.allocate(stream, size);
  const recorded_invalid_frees reported;
  gpu.host_function(stream, [&] { pool.free(cpu, p); });
  CHECK(recorded_invalid_frees::pointers.empty());
  void* const next = pool.allocate(stream, size);
  CHECK((pool.caches() ? next == p : pool.statistics().cached_bytes == 0));
  pool.free(stream, next);
}
