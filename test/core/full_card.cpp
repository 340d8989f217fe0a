// Pools that share a card with each other and with the rest of the process, and that run out.
#include <core/steps.hpp>
#include <src/driver/plain_calls.hpp>
#include <src/driver/virtual_memory.hpp>

using namespace cupool;
using namespace cupool::test;

namespace {

/// Takes all of the card but `room`.
struct nearly_full_card {
  static constexpr std::size_t room = 2048 * MiB, most = room / 10 * 6;

  checked_rig gpu;
  CUstream stream = gpu.stream();
  const subject idle = pool_on_each_backing();
  const std::uintptr_t ballast = detail::allocate_on_device(detail::read_device_memory().free - room);

  nearly_full_card() { REQUIRE(ballast != 0); }
  nearly_full_card(const nearly_full_card&) = delete;
  nearly_full_card& operator=(const nearly_full_card&) = delete;
  ~nearly_full_card() { detail::try_free_on_device(ballast); }

  static subject pool_on_each_backing() {
    return cached_pool_on(GENERATE(backing::driver_pool, backing::pages, backing::plain));
  }

  void fill(const subject& pool) {
    void* const block = pool.allocate(stream, most);
    write_late(gpu, stream, block, MiB);
    pool.free(stream, block);
  }
};

}  // namespace

TEST_CASE("a pool that runs out takes the idle memory of another, also of one that has ended") {
  nearly_full_card card;
  const bool has_ended = GENERATE(false, true);
  card.fill(has_ended ? cached_pool_on(card.idle.pool().backing()) : card.idle);
  const subject other = cached_pool_on(GENERATE(backing::driver_pool, backing::pages, backing::plain));
  CUstream stream = card.gpu.stream();
  void* const block = other.allocate(stream, card.most);
  card.gpu.write(stream, block, MiB, 7);
  card.gpu.expect(stream, block, MiB, 7);
  other.free(stream, block);
  CHECK((other.drains() && card.idle.drains()));
}

TEST_CASE("a capture takes another pool's finished memory, and stays intact") {
  nearly_full_card card;
  card.fill(card.idle);
  card.gpu.synchronize(card.stream);
  const subject other = cached_pool_on(backing::pages);
  card.gpu.begin_capture(card.stream);
  other.free(card.stream, other.allocate(card.stream, card.most));
  card.gpu.destroy(finish(card.gpu, card.stream));
  CHECK(card.gpu.eventually([&] { return other.drains(); }));
}

TEST_CASE("a request that the card could never serve waits for nothing, and keeps the cache") {
  nearly_full_card card;
  card.fill(card.idle);
  const std::size_t before = card.idle.statistics().reserved_bytes;
  card.gpu.block(card.stream);
  card.idle.free(card.stream, card.idle.allocate(card.stream, card.most));
  CHECK_THROWS_AS(card.idle.allocate(card.gpu.stream(), card.room + 256 * MiB), out_of_memory);
  CHECK(card.gpu.is_busy(card.stream));
  CHECK(card.idle.statistics().reserved_bytes == before);
  card.gpu.unblock();
  CHECK(card.idle.drains());
}

TEST_CASE("a request is served if it fits only with a foreign driver pool's idle memory and the pool's own") {
  nearly_full_card card;
  CUmemoryPool foreign = create_driver_pool();
  detail::write_attribute(foreign, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, SIZE_MAX);
  detail::free_to_pool(detail::allocate_from_pool(foreign, card.room / 4, card.stream), card.stream);
  card.gpu.synchronize(card.stream);
  card.fill(card.idle);
  card.idle.free(cpu, card.idle.allocate(cpu, card.room / 8 * 7));
  CHECK(card.idle.drains());
  detail::destroy_pool(foreign);
}

TEST_CASE("only a pool on the driver's lends its idle memory to cudaMalloc") {
  nearly_full_card card;
  card.fill(card.idle);
  card.gpu.synchronize(card.stream);
  const std::uintptr_t taken = detail::allocate_on_device(card.most);
  CHECK((taken != 0) == card.idle.has_driver_pool());
  CHECK((taken == 0 || detail::try_free_on_device(taken)));
  CHECK(card.idle.drains());
}

TEST_CASE("a limit holds by the card's own count, whatever the GPU was busy with") {
  checked_rig gpu;
  constexpr std::size_t limit = 1024 * MiB;
  memory_pool_properties properties = capped_at(limit);
  properties.release_threshold = GENERATE(SIZE_MAX, limit / 2);
  CUstream first = gpu.stream(), second = gpu.stream();
  gpu.busy(first, 1);
  const subject pool =
      cached_pool_on(GENERATE(backing::driver_pool, backing::pages, backing::plain), properties);
  const std::size_t before = detail::read_device_memory().free;
  void* const pending = pool.allocate(first, 64 * MiB);
  gpu.busy(first, 600);
  pool.free(first, pending);
  gpu.wait(second, first);

  std::vector<void*> temporaries, results;
  const auto add = [&](std::vector<void*>& to, std::size_t bytes) {
    try {
      to.push_back(pool.allocate(second, bytes));
    } catch (const out_of_memory&) {  // NOLINT(bugprone-empty-catch): the limit is meant to be met.
    }
  };
  for (int i = 0; i < 30; ++i) add(temporaries, 30 * MiB), add(results, 2 * MiB);
  for (void* block : temporaries) pool.free(second, block);
  gpu.synchronize(second);
  for (int i = 0; i < 40; ++i) add(results, 31 * MiB);
  gpu.synchronize(second);
  CHECK(before - detail::read_device_memory().free <=
        limit + detail::margin_of(limit) + detail::driver_chunk);
  CHECK(pool.statistics().live_bytes <= limit);
  for (void* block : results) pool.free(second, block);
  CHECK(pool.drains());
}

TEST_CASE("a pool with a limit takes another's idle memory for the pages that it lacks") {
  nearly_full_card card;
  const subject limited = cached_pool_on(backing::pages, capped_at(card.room / 2));
  limited.free(cpu, limited.allocate(cpu, card.room / 10 * 3));
  card.fill(card.idle);
  limited.free(cpu, limited.allocate(cpu, card.room / 100 * 48));
  CHECK((limited.drains() && card.idle.drains()));
}

TEST_CASE("on a full card, try_allocate takes another pool's finished memory, and waits for none") {
  nearly_full_card card;
  const subject other = cached_pool_on(GENERATE(backing::driver_pool, backing::pages, backing::plain));
  CUstream stream = card.gpu.stream(), unrelated = card.gpu.stream();
  void* const pending = card.idle.allocate(card.stream, card.most);
  card.gpu.block(card.stream);
  card.idle.free(card.stream, pending);
  CHECK(other.try_allocate(stream, card.most) == nullptr);
  CHECK(card.gpu.is_busy(card.stream));
  card.gpu.unblock();
  card.gpu.synchronize(card.stream);

  card.gpu.block(unrelated);
  void* const block = other.try_allocate(stream, card.most);
  CHECK((block != nullptr) != card.idle.is_plain());
  CHECK(card.gpu.is_busy(unrelated));
  card.gpu.unblock();
  other.free(stream, block);
  CHECK((other.drains() && card.idle.drains()));
}

TEST_CASE("try_allocate leaves alone an ended pool whose plain allocations would wait for the device") {
  nearly_full_card card;
  card.fill(subject{{kind::device, false, backing::plain}});
  card.gpu.synchronize(card.stream);
  CUstream unrelated = card.gpu.stream();
  card.gpu.block(unrelated);
  CHECK(card.idle.try_allocate(card.stream, card.most) == nullptr);
  CHECK(card.gpu.is_busy(unrelated));
  card.gpu.unblock();
  card.idle.free(card.stream, card.idle.allocate(card.stream, card.most));
  CHECK(card.idle.drains());
}
