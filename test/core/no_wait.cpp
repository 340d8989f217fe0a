// Requests and trims that must not wait: near the limit, and those that only try.
#include <core/steps.hpp>
#include <src/pool/pool_state.hpp>
#include <thread>

using namespace cupool;
using namespace cupool::test;

namespace {

/// A pool that is full but for memory that a stream has freed with no fence, beside work that never used it.
struct unfenced_in_the_way {
  static constexpr std::size_t limit = 1024 * MiB, scratch = 4 * MiB;

  checked_rig gpu;
  CUstream stream = gpu.stream(), idle = gpu.stream(), unrelated = gpu.stream();
  const subject pool = cached_pool_on(GENERATE(backing::driver_pool, backing::pages, backing::plain),
                                      capped_at(GENERATE(true, false) ? limit : 0));
  void* const live = pool.allocate(stream, 600 * MiB);

  unfenced_in_the_way() {
    pool.pool().set_max_pool_size(limit);
    for (int i = 0; i < 100; ++i) pool.free(idle, pool.allocate(idle, scratch));
    gpu.synchronize(stream);
    gpu.synchronize(idle);
    gpu.block(unrelated);
  }
  unfenced_in_the_way(const unfenced_in_the_way&) = delete;
  unfenced_in_the_way& operator=(const unfenced_in_the_way&) = delete;
  ~unfenced_in_the_way() { pool.free(stream, live); }
};

}  // namespace

TEST_CASE("a request near the limit does not wait for the device because of unfenced memory") {
  unfenced_in_the_way f;
  const std::size_t bytes = GENERATE(422 * MiB, 424 * MiB);
  void* const block =
      GENERATE(true, false) ? f.pool.allocate(f.stream, bytes) : f.pool.try_allocate(f.stream, bytes);
  REQUIRE(block != nullptr);
  CHECK(f.gpu.is_busy(f.unrelated));
  f.gpu.write(f.stream, block, bytes, 7);
  f.gpu.expect(f.stream, block, bytes, 7);
  f.pool.free(f.stream, block);
}

TEST_CASE("the margin that spares a wait never becomes live, and goes back by itself") {
  unfenced_in_the_way f;
  void* const block = f.pool.allocate(f.stream, 422 * MiB);
  CHECK_THROWS_AS(f.pool.allocate(f.idle, f.scratch), out_of_memory);
  void* const last = f.pool.allocate(f.idle, 2 * MiB);
  CHECK(f.pool.try_allocate(f.idle, 1) == nullptr);
  CHECK((f.gpu.is_busy(f.unrelated) && f.pool.statistics().live_bytes == f.limit));

  f.pool.free(f.idle, last);
  f.pool.free(f.stream, block);
  f.gpu.unblock();
  CHECK(f.gpu.eventually([&] {
    for (CUstream stream : {f.stream, f.idle}) {
      f.pool.free(stream, f.pool.allocate(stream, f.scratch));
      f.gpu.synchronize(stream);
    }
    static_cast<void>(f.pool.statistics());
    return !detail::state_of(f.pool.pool()).cache.is_metered();
  }));
}

TEST_CASE("a pool whose margin stays in use still has hits, and keeps to its limit") {
  checked_rig gpu;
  constexpr std::size_t limit = 64 * MiB, bytes = 512 * KiB;
  const subject pool = cached_device_pool(capped_at(limit));
  CUstream first = gpu.stream(), second = gpu.stream();
  std::vector<void*> blocks(limit / bytes);
  for (void*& block : blocks) block = pool.allocate(first, bytes);
  gpu.block(first);
  for (const std::size_t i : {10U, 50U}) pool.free(first, std::exchange(blocks[i], nullptr));
  blocks[10] = pool.allocate(second, bytes);
  REQUIRE((gpu.is_busy(first) && detail::state_of(pool.pool()).cache.is_metered()));
  gpu.unblock();

  int misses = 0;
  for (int i = 0; i < 1000; ++i) {
    void* const hit = pool.access().try_hit(second, 4 * KiB);
    misses += hit == nullptr ? 1 : 0;
    pool.free(second, hit != nullptr ? hit : pool.allocate(second, 4 * KiB));
  }
  CHECK(misses < 20);
  while (void* block = pool.try_allocate(blocks.size() % 2 == 0 ? first : second, 4 * KiB))
    blocks.push_back(block);
  CHECK(pool.statistics().live_bytes == limit);
  for (void* block : blocks) pool.free(second, block);
  CHECK(pool.drains());
}

TEST_CASE("under a large limit too, streams keep no more unfenced than a request can do without") {
  checked_rig gpu;
  constexpr std::size_t limit = 16384 * MiB, most = limit / 2;
  const subject pool = cached_device_pool(capped_at(limit));
  void* const live = pool.allocate(cpu, most);
  for (int i = 0; i < 8; ++i) {
    CUstream idle = gpu.stream();
    for (int round = 0; round < 100; ++round) pool.free(idle, pool.allocate(idle, 40 * MiB));
    gpu.synchronize(idle);
  }
  CUstream stream = gpu.stream(), unrelated = gpu.stream();
  gpu.block(unrelated);
  pool.free(stream, pool.allocate(stream, limit - most));
  CHECK(gpu.is_busy(unrelated));
  pool.free(cpu, live);
}

TEST_CASE("try_allocate gives null where allocate would wait or throw, and calls no handler") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  constexpr std::size_t limit = 64 * MiB;
  const subject pool{which, capped_at(limit)};
  pool.pool().set_out_of_memory_handler([](const out_of_memory&) {
    FAIL_CHECK("it was called");
    return false;
  });
  CUstream blocked = gpu.stream(), stream = GENERATE(true, false) ? gpu.stream() : nullptr;
  CUstream owner = gpu.stream();
  void* const first = pool.try_allocate(owner, limit);
  REQUIRE(first != nullptr);
  gpu.wait(blocked, owner);
  gpu.block(blocked);
  gpu.write(blocked, first, MiB, 0xee);
  pool.record_use(first, blocked);
  CHECK(pool.try_allocate(stream, limit / 2) == nullptr);
  pool.free(owner, first);
  for (const std::size_t bytes : {std::size_t{0}, limit / 2, limit + 1, SIZE_MAX})
    CHECK(pool.try_allocate(stream, bytes) == nullptr);
  CHECK((gpu.is_busy(blocked) && pool.statistics().live_bytes == 0));

  gpu.unblock();
  gpu.synchronize(blocked);
  gpu.synchronize(owner);
  void* const second = pool.try_allocate(stream, limit / 2);
  CHECK(second != nullptr);
  pool.free(stream, second);
  CHECK(pool.drains());
}

TEST_CASE("try_allocate frees no plain allocation to make room") {
  checked_rig gpu;
  const subject pool = cached_pool_on(backing::plain, capped_at(64 * MiB));
  CUstream unrelated = gpu.stream();
  void* const first = pool.allocate(cpu, 32 * MiB);
  pool.free(cpu, pool.allocate(cpu, 32 * MiB));
  pool.free(cpu, first);
  gpu.block(unrelated);
  CHECK(pool.try_allocate(cpu, 48 * MiB) == nullptr);
  CHECK(gpu.is_busy(unrelated));
  gpu.unblock();
  pool.free(cpu, pool.allocate(cpu, 48 * MiB));
}

TEST_CASE("try_trim_to releases what has finished, and leaves the rest") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  constexpr std::size_t bytes = 64 * MiB;
  const subject pool{which};
  CUstream done = gpu.stream(), blocked = gpu.stream();
  void* const finished = pool.allocate(done, bytes);
  void* const pending = pool.allocate(blocked, bytes);
  gpu.block(blocked);
  gpu.write(blocked, pending, bytes, 0xee);
  pool.free(blocked, pending);
  pool.free(done, finished);
  gpu.synchronize(done);

  if (pool.caches()) CHECK(pool.pool().try_trim_to(2 * bytes) == 2 * bytes);
  const std::size_t left = pool.pool().try_trim_to(0);
  CHECK(left == (pool.is_plain() ? 2 * bytes : bytes));  // Freeing a plain allocation waits for the device.
  CHECK((left == pool.statistics().reserved_bytes && gpu.is_busy(blocked)));
  gpu.unblock();
  gpu.synchronize(blocked);
  CHECK(pool.pool().try_trim_to(0) == (pool.is_plain() ? 2 * bytes : 0));
}

TEST_CASE("a janitor's try_trim_to and try_allocate leave another thread's capture intact") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  constexpr std::size_t limit = 128 * MiB;
  const subject pool{which, capped_at(limit)};
  CUstream idle = gpu.stream(), own = gpu.stream(), capturing = gpu.stream();
  pool.earn_allowance(idle);
  pool.free(own, pool.allocate(own, limit / 2));
  gpu.synchronize(own);
  gpu.begin_capture(capturing);
  gpu.empty_kernel(capturing);
  std::size_t left = 0, served = 0;
  std::thread{[&] {
    left = pool.pool().try_trim_to(0);
    for (const std::size_t bytes : {KiB, limit / 4, limit, 2 * limit}) {
      for (CUstream stream : {own, CUstream{}}) {
        void* const block = pool.try_allocate(stream, bytes);
        served += block != nullptr ? 1 : 0;
        pool.free(stream, block);
      }
    }
    pool.pool().set_max_pool_size(limit / 4);
    pool.pool().set_max_pool_size(2 * limit);
  }}.join();
  gpu.destroy(finish(gpu, capturing));
  CHECK((served >= 4 && (left < limit / 2 || pool.is_plain())));
  CHECK(pool.drains());
}

TEST_CASE("try_trim_to gets a stream's unfenced memory after that stream's next free") {
  checked_rig gpu;
  const subject pool = cached_device_pool();
  CUstream stream = gpu.stream();
  for (int i = 0; i < 100; ++i) pool.free(stream, pool.allocate(stream, 4 * MiB));
  gpu.synchronize(stream);
  REQUIRE(pool.pool().try_trim_to(0) != 0);
  pool.free(stream, pool.allocate(stream, 4 * MiB));
  gpu.synchronize(stream);
  CHECK(pool.pool().try_trim_to(0) == 0);
}
