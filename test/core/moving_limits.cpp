// Limits that change while a pool runs, and what a handler learns of a request.
#include <atomic>
#include <core/steps.hpp>
#include <src/driver/stream.hpp>
#include <src/driver/virtual_memory.hpp>
#include <thread>

using namespace cupool;
using namespace cupool::test;

TEST_CASE("a limit can be raised past the one that the pool was made with, and removed") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which, capped_at(16 * MiB)};
  CUstream stream = gpu.stream();
  void* const early = pool.allocate(stream, 12 * MiB);
  gpu.write(stream, early, 12 * MiB, 1);
  CHECK_THROWS_AS(pool.allocate(stream, 148 * MiB), out_of_memory);

  pool.pool().set_max_pool_size(160 * MiB);
  CHECK((pool.pool().max_pool_size() == 160 * MiB &&
         pool.pool().attribute(attributes::max_pool_size) == 160 * MiB));
  void* const late = pool.allocate(stream, 148 * MiB);
  gpu.write(stream, late, 148 * MiB, 2);
  CHECK_THROWS_SAYING(pool.allocate(stream, 1), out_of_memory, "max_pool_size is 160.0 MiB");
  CHECK(pool.statistics().reserved_bytes >= 160 * MiB);

  pool.pool().set_max_pool_size(0);
  CHECK(pool.pool().max_pool_size() == 0);
  pool.free(stream, pool.allocate(stream, 200 * MiB));
  CHECK(pool.statistics().peak_reserved_bytes >= 360 * MiB);
  gpu.expect(stream, early, 12 * MiB, 1);
  gpu.expect(stream, late, 148 * MiB, 2);
  for (void* block : {early, late}) pool.free(stream, block);
  CHECK(pool.drains());
}

TEST_CASE("a lowered limit holds at once, also for cached blocks, and waits for nothing") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which, capped_at(GENERATE(0U, 512U) * MiB)};
  CUstream stream = new_or_busy_stream(gpu, pool), blocked = gpu.stream();
  std::vector<void*> blocks(8);
  for (void*& block : blocks) block = pool.allocate(stream, 32 * MiB);
  const auto free_down_to = [&](std::size_t count) {
    for (; blocks.size() > count; blocks.pop_back()) pool.free(stream, blocks.back());
  };
  free_down_to(4);
  gpu.write(stream, blocks[0], 32 * MiB, 1);
  gpu.block(blocked);
  pool.pool().set_max_pool_size(64 * MiB);
  CHECK_THROWS_AS(pool.allocate(stream, 1), out_of_memory);
  CHECK(pool.try_allocate(stream, 32 * MiB) == nullptr);
  CHECK(gpu.is_busy(blocked));
  gpu.unblock();

  free_down_to(1);
  blocks.push_back(pool.allocate(stream, 32 * MiB));
  CHECK_THROWS_AS(pool.allocate(stream, 1), out_of_memory);
  gpu.expect(stream, blocks[0], 32 * MiB, 1);
  free_down_to(0);
  CHECK(pool.drains());
}

TEST_CASE("a limit that is lowered twice holds for a stream that has had hits in between") {
  checked_rig gpu;
  const subject pool = cached_device_pool();
  CUstream stream = gpu.stream();
  std::vector<void*> blocks(512);
  for (void*& block : blocks) block = pool.allocate(stream, 64 * KiB);
  for (std::size_t i = 0; i < blocks.size(); i += 2) pool.free(stream, std::exchange(blocks[i], nullptr));
  pool.pool().set_max_pool_size(24 * MiB);
  for (int i = 0; i < 3; ++i) pool.free(stream, pool.allocate(stream, KiB));
  pool.pool().set_max_pool_size(16 * MiB);
  CHECK_THROWS_AS(pool.allocate(stream, KiB), out_of_memory);
  for (void* block : blocks) pool.free(stream, block);
}

TEST_CASE("a pool gives up what it has beyond a lowered limit with no trim, once that has finished") {
  checked_rig gpu;
  const subject pool = cached_device_pool();
  constexpr std::size_t limit = 128 * MiB;
  CUstream stream = gpu.stream();
  void* const block = pool.allocate(stream, 1024 * MiB);
  const bool is_busy = GENERATE(false, true);
  if (is_busy) gpu.block(stream);
  pool.free(stream, block);
  if (!is_busy) gpu.synchronize(stream);
  const std::size_t free_before = detail::read_device_memory().free;
  pool.pool().set_max_pool_size(limit);
  const auto has_shrunk = [&] { return detail::read_device_memory().free >= free_before + 800 * MiB; };
  CHECK(has_shrunk() != is_busy);
  gpu.unblock();
  CHECK(gpu.eventually([&] {
    pool.free(stream, pool.allocate(stream, MiB));
    gpu.synchronize(stream);
    return has_shrunk();
  }));
}

TEST_CASE("a limit that the driver does not know holds for memory that is on its way back to it") {
  checked_rig gpu;
  constexpr std::size_t limit = 128 * MiB;
  const kind memory = GENERATE(kind::device, kind::managed);
  const subject pool{if_supported({memory, GENERATE(true, false), backing::driver_pool}),
                     capped_at(memory == kind::managed ? limit : 0)};
  pool.pool().set_max_pool_size(limit);
  for (std::size_t i = 0; i < 6; ++i) {
    CUstream stream = gpu.stream();
    for (const std::size_t bytes : {(100 + i) * MiB, MiB}) {
      void* const block = pool.allocate(stream, bytes);
      write_late(gpu, stream, block, MiB);
      pool.free(stream, block);
    }
  }
  CHECK(pool.statistics().peak_reserved_bytes <= limit + detail::margin_of(limit) + detail::driver_chunk);
  CHECK(pool.drains());
}

TEST_CASE("under a limit that was set later, a busy stream gets its own returns again with no wait") {
  checked_rig gpu;
  constexpr std::size_t limit = 1024 * MiB;
  const subject pool{{kind::device, GENERATE(true, false), backing::driver_pool}};
  pool.pool().set_max_pool_size(limit);
  CUstream stream = gpu.stream();
  std::vector<void*> blocks(4);
  for (void*& block : blocks) block = pool.allocate(stream, 200 * MiB);
  gpu.block(stream);
  for (const std::size_t i : {0U, 2U, 3U, 1U}) pool.free(stream, blocks[i]);
  pool.free(stream, pool.allocate(stream, 600 * MiB));
  CHECK(gpu.is_busy(stream));
  CHECK(pool.statistics().peak_reserved_bytes <= limit + detail::margin_of(limit) + detail::driver_chunk);
}

TEST_CASE("a framework's pool gives up what it has beyond a lowered limit") {
  checked_rig gpu;
  const subject pool = cached_device_pool();
  CUstream stream = gpu.stream();
  const auto free = [&, id = detail::identify(stream).id](void* block) {
    pool.access().deallocate_loosely(stream, id, block, 0);
  };
  std::vector<void*> blocks(20);
  for (void*& block : blocks) block = pool.allocate(stream, 100 * MiB);
  for (void* block : blocks) free(block);
  pool.pool().set_max_pool_size(500 * MiB);
  CHECK(gpu.eventually([&] {
    free(pool.allocate(stream, 10 * MiB));
    gpu.synchronize(stream);
    return pool.statistics().reserved_bytes <= 640 * MiB;
  }));
}

TEST_CASE("no request that starts after a limit was lowered takes the live bytes past it") {
  checked_rig gpu;
  const subject pool = cached_device_pool();
  std::atomic<bool> done{false};
  std::vector<std::thread> workers(4);
  const scoped_subject all{pool, "all"};
  std::atomic<std::uint64_t> rounds{0}, phase{0}, excesses{0};
  for (std::thread& worker : workers) {
    worker = std::thread{[&, stream = gpu.stream()] {
      for (; !done; ++rounds) {
        const std::uint64_t before = phase;
        void* const block = all.try_allocate(stream, 3 * MiB);
        if (block != nullptr && before % 2 == 1 && phase == before) ++excesses;
        all.free(stream, block);
      }
    }};
  }
  const auto let_them_work = [&] {
    for (const std::uint64_t until = rounds + 20; rounds < until;) std::this_thread::yield();
  };
  for (int i = 0; i < 20; ++i) {
    pool.pool().set_max_pool_size(2 * MiB);
    ++phase, let_them_work(), ++phase;
    pool.pool().set_max_pool_size(0);
    let_them_work();
  }
  done = true;
  for (std::thread& worker : workers) worker.join();
  CHECK((excesses == 0 && all.scope.peak_live_bytes() >= 3 * MiB));
  CHECK(pool.drains());
}

TEST_CASE("a limit that cannot move says why, and stays") {
  checked_rig gpu;
  memory_pool_properties properties = capped_at(64 * MiB);
  properties.allocation_handle_type = cudaMemHandleTypePosixFileDescriptor;
  const subject shareable{{kind::device, true, backing::driver_pool}, properties};
  CHECK_THROWS_SAYING(shareable.pool().set_max_pool_size(65 * MiB), std::invalid_argument,
                      "create it with a higher one");
  CHECK(shareable.pool().max_pool_size() == 64 * MiB);
  for (const std::size_t limit : {32 * MiB, 64 * MiB}) shareable.pool().set_max_pool_size(limit);
  shareable.free(cpu, shareable.allocate(cpu, 64 * MiB));

  CUmemoryPool foreign = create_driver_pool();
  CHECK_THROWS_SAYING(subject::over(foreign).pool().set_max_pool_size(MiB), std::invalid_argument,
                      "wrapped pool");
  finish_ending_pools();
  detail::destroy_pool(foreign);
}

TEST_CASE("a percentage is of the device's whole memory") {
  checked_rig gpu;
  const subject starts_the_driver{{kind::device, true}};
  const std::size_t total = detail::read_device_memory().total;
  CHECK(percent_of_device_memory(100) == total);
  CHECK(percent_of_device_memory(12.5) == total / 8);
  for (const double bad : {0.0, -1.0, 100.5, std::numeric_limits<double>::quiet_NaN()})
    CHECK_THROWS_SAYING(percent_of_device_memory(bad), std::invalid_argument, "above 0, and at most 100");
  CHECK_THROWS_SAYING(percent_of_device_memory(50, 99), std::invalid_argument, "device 99");
}

TEST_CASE("the handler learns the request's stream, and can spill on it with no wait") {
  checked_rig gpu;
  const subject pool = cached_device_pool(capped_at(32 * MiB)), host{{kind::pinned, true}};
  CUstream stream = gpu.stream();
  void* const cold = pool.allocate(stream, 32 * MiB);
  void* const spilled = host.allocate(cpu, 32 * MiB);
  gpu.block(stream);
  gpu.write(stream, cold, 32 * MiB, 1);
  std::vector<CUstream> seen;
  pool.pool().set_out_of_memory_handler([&](const out_of_memory& error) {
    seen.push_back(error.stream());
    if (error.stream() != stream) return false;
    gpu.copy(error.stream(), spilled, cold, 32 * MiB, 1);
    return pool.free(error.stream(), cold), true;
  });
  CHECK_THROWS_AS(pool.allocate(cpu, MiB), out_of_memory);
  CHECK_THROWS_AS(pool.resource().allocate(cudaStream_t{}, MiB), out_of_memory);
  void* const hot = pool.allocate(stream, 32 * MiB);
  CHECK(gpu.is_busy(stream));
  CHECK(seen == std::vector<CUstream>{nullptr, CU_STREAM_LEGACY, stream});
  gpu.write(stream, hot, 32 * MiB, 2);
  gpu.expect(stream, spilled, 32 * MiB, 1);
  pool.free(stream, hot);
  host.free(stream, spilled);
}

TEST_CASE("streams get hits in a pool whose scattered blocks keep it beyond a lowered limit") {
  checked_rig gpu;
  const subject pool = cached_device_pool();
  CUstream first = gpu.stream();
  std::vector<void*> blocks(4096);
  for (void*& block : blocks) block = pool.allocate(first, 512 * KiB);
  for (std::size_t i = 0; i < blocks.size(); i += 2) pool.free(first, std::exchange(blocks[i], nullptr));
  pool.pool().set_max_pool_size(1536 * MiB);
  std::vector<CUstream> streams(8);
  for (CUstream& stream : streams) stream = gpu.stream();
  int misses = 0;
  for (int round = 0; round < 1000; ++round) {
    for (CUstream stream : streams) {
      void* const hit = pool.access().try_hit(stream, 4 * KiB);
      misses += hit == nullptr ? 1 : 0;
      void* const block = hit != nullptr ? hit : pool.allocate(stream, 4 * KiB);
      if (pool.access().try_deallocate(stream, block)) continue;
      ++misses;
      pool.free(stream, block);
    }
  }
  CHECK(misses < 1600);
  for (void* block : blocks) pool.free(first, block);
}
