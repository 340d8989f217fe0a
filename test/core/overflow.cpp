// Requests that get host memory for the part that does not fit.
#include <core/marked_blocks.hpp>
#include <cupool/unique_buffer.hpp>
#include <src/driver/plain_calls.hpp>
#include <src/driver/virtual_memory.hpp>

using namespace cupool;
using namespace cupool::test;

namespace {

struct overflowing_pool {
  checked_rig gpu;
  const subject pool = cached_pool_on(backing::pages, overflowing(128 * MiB, 100 * MiB));
  CUstream stream = gpu.stream();
  marked_blocks blocks{gpu, pool, stream};

  [[nodiscard]] std::size_t on_host() const { return pool.statistics().host_bytes; }
};

}  // namespace

TEST_CASE_METHOD(overflowing_pool, "only the part of a block that does not fit is on the host") {
  blocks.add(64 * MiB);
  void* const freed = pool.allocate(stream, 32 * MiB);
  write_late(gpu, stream, freed, 32 * MiB);
  pool.free(stream, freed);
  blocks.add(100 * MiB);
  blocks.check();
  const pool_statistics now = pool.statistics();
  CHECK((now.live_bytes == 164 * MiB && now.host_bytes == 36 * MiB && now.cached_bytes == 0));
  CHECK((now.reserved_bytes == 128 * MiB && now.peak_reserved_bytes == 128 * MiB));
  CHECK(pool.pool().snapshot().outstanding().front().host_bytes == 36 * MiB);
  CHECK(pool.pool().snapshot().summary().find("(36.0 MiB on the host)") != std::string::npos);
  pool.access().validate();
  blocks.clear();
  CHECK(pool.drains());
}

TEST_CASE_METHOD(overflowing_pool, "overflow has a limit, and a request beyond it loses nothing") {
  blocks.add(200 * MiB);
  for (const std::size_t bytes : {30 * MiB, 1024 * MiB, SIZE_MAX})
    CHECK_THROWS_AS(pool.allocate(stream, bytes), out_of_memory);
  blocks.add(28 * MiB);
  CHECK(on_host() == 100 * MiB);
  CHECK_THROWS_AS(pool.allocate(stream, 256), out_of_memory);
  blocks.check();
}

TEST_CASE_METHOD(overflowing_pool,
                 "the handler has its turn before overflow, which try_allocate never takes") {
  void* spare = pool.allocate(stream, 100 * MiB);
  int calls = 0;
  pool.pool().set_out_of_memory_handler([&](const out_of_memory&) {
    pool.free(stream, spare);
    return ++calls, std::exchange(spare, nullptr) != nullptr;
  });
  CHECK(pool.try_allocate(stream, 100 * MiB) == nullptr);
  blocks.add(100 * MiB);
  CHECK((calls == 1 && on_host() == 0));
  blocks.add(100 * MiB);
  CHECK((calls == 2 && on_host() != 0));
}

TEST_CASE_METHOD(overflowing_pool, "no block gets host memory while the device has room") {
  const std::size_t bytes = GENERATE(4 * KiB, 3 * MiB, 40 * MiB);
  pool.earn_allowance(stream);
  pool.trim();
  void* const ballast = pool.allocate(stream, 128 * MiB);
  void* const lasting = pool.allocate(stream, bytes);
  for (int round = 0; round < 3; ++round) pool.free(stream, pool.allocate(stream, bytes));
  CHECK(on_host() == bytes);
  pool.free(stream, ballast);
  for (int round = 0; round < 3; ++round) blocks.add(bytes);
  CHECK(on_host() == bytes);
  pool.free(stream, lasting);
  CHECK(on_host() == 0);
  blocks.check();
}

TEST_CASE_METHOD(overflowing_pool,
                 "beside overflow, a request still waits for device memory that was freed") {
  const std::size_t bytes = GENERATE(4 * KiB, 100 * MiB);
  void* const ballast = pool.allocate(stream, 128 * MiB);
  blocks.add(4 * KiB), blocks.add(90 * MiB);
  int calls = 0;
  pool.pool().set_out_of_memory_handler([&](const out_of_memory&) { return ++calls, false; });
  write_late(gpu, stream, ballast, MiB);
  pool.free(stream, ballast);
  CUstream other = gpu.stream();
  void* const block = pool.allocate(other, bytes);
  CHECK((calls == 0 && on_host() == 90 * MiB + 4 * KiB));
  pool.free(other, block);
}

TEST_CASE_METHOD(overflowing_pool, "small blocks share their host pages") {
  blocks.add(128 * MiB);
  for (int count = 0; count < 100; ++count) blocks.add(64 * KiB);
  CHECK(on_host() == 6400 * KiB);
  void* const aligned = pool.allocate(stream, 256, MiB / 2);
  CHECK(reinterpret_cast<std::uintptr_t>(aligned) % (MiB / 2) == 0);
  pool.free(stream, aligned);
  blocks.check();
}

TEST_CASE_METHOD(overflowing_pool, "an overflowed block is not reused before the work on it has ended") {
  const std::size_t bytes = GENERATE(4 * KiB, 40 * MiB);
  blocks.add(128 * MiB);
  blocks.add(256);
  void* const first = pool.allocate(stream, bytes);
  write_late(gpu, stream, first, bytes);
  pool.free(stream, first);
  CUstream other = gpu.stream();
  void* const second = pool.allocate(other, bytes);
  gpu.write(other, second, bytes, 7);
  CHECK(gpu.faults() == nothing);
  gpu.expect(other, second, bytes, 7);
  pool.free(other, second);
}

TEST_CASE_METHOD(overflowing_pool, "a wake brings overflow to the device as far as there is room") {
  void* const first = pool.allocate(stream, 40 * MiB);
  void* const second = pool.allocate(stream, 88 * MiB);
  gpu.busy(stream);
  blocks.add(80 * MiB);
  blocks.add(4 * KiB);
  pool.pool().wake();
  CHECK(on_host() == 80 * MiB + 4 * KiB);
  pool.free(stream, first);
  gpu.busy(stream);
  blocks.fill();
  pool.pool().wake();
  CHECK((on_host() < 80 * MiB && on_host() >= 40 * MiB && pool.statistics().reserved_bytes <= 128 * MiB));
  blocks.check();
  pool.free(stream, second);
  if (GENERATE(false, true)) pool.pool().sleep();
  pool.pool().wake();
  CHECK((on_host() == 0 && pool.statistics().reserved_bytes == 82 * MiB));
  blocks.check();
  pool.access().validate();
}

TEST_CASE_METHOD(overflowing_pool, "a capture can overflow, and its graph keeps that memory") {
  blocks.add(120 * MiB);
  gpu.synchronize(stream);
  gpu.begin_capture(stream);
  void* const scratch = pool.allocate(stream, 40 * MiB);
  gpu.write(stream, scratch, 40 * MiB, 99);
  gpu.expect(stream, scratch, 40 * MiB, 99);
  const bool outlives_capture = GENERATE(false, true);
  if (!outlives_capture) pool.free(stream, scratch);
  const rig::graph graph = finish(gpu, stream);
  if (outlives_capture) pool.free(stream, scratch);
  blocks.add(40 * MiB);
  gpu.launch(graph, stream);
  blocks.check();
  blocks.clear();
  pool.pool().wake();
  CHECK(pool.statistics().reserved_bytes == 40 * MiB);
  gpu.launch(graph, stream);
  gpu.destroy(graph);
  CHECK(gpu.eventually([&] { return pool.drains(); }));
}

TEST_CASE_METHOD(overflowing_pool, "a buffer grows into overflow, and a scope's limit still holds") {
  {
    unique_buffer<char> buffer{stream, pool.resource(), 60 * MiB};
    gpu.write(stream, buffer.data(), 60 * MiB, 9);
    buffer.resize(140 * MiB);
    gpu.expect(stream, buffer.data(), 60 * MiB, 9);
    CHECK(on_host() != 0);
  }
  const scoped_subject scoped{pool, "query", 150 * MiB};
  void* const block = scoped.allocate(stream, 140 * MiB);
  CHECK(scoped.scope.live_bytes() == 140 * MiB);
  CHECK_THROWS_SAYING(scoped.allocate(stream, 20 * MiB), out_of_memory, "query");
  scoped.free(stream, block);
  CHECK(scoped.scope.live_bytes() == 0);
}

TEST_CASE("a pool with no limit overflows when the card is full, after the other pools have made way") {
  checked_rig gpu;
  CUstream stream = gpu.stream();
  const subject pool = cached_pool_on(backing::pages, overflowing(0, 1024 * MiB)),
                other = cached_pool_on(backing::pages);
  marked_blocks blocks{gpu, pool, stream};
  blocks.add(MiB), blocks.check();  // Loads the kernels.
  const std::uintptr_t ballast = detail::allocate_on_device(detail::read_device_memory().free - 1024 * MiB);
  other.free(stream, other.allocate(stream, 600 * MiB));
  blocks.add(1200 * MiB);
  blocks.check();
  CHECK((pool.statistics().host_bytes >= 176 * MiB && pool.statistics().host_bytes <= 300 * MiB));
  detail::try_free_on_device(ballast);
  pool.pool().wake();
  CHECK(pool.statistics().host_bytes == 0);
  blocks.check();
}

TEST_CASE("overflow_size chooses pages, and is refused where they cannot serve") {
  checked_rig gpu;
  const memory_pool_properties wanted = overflowing(32 * MiB, 32 * MiB);
  const scoped_setting preference{"CUPOOL_BACKING", "plain"};
  const subject pool{{kind::device, true}, wanted};
  CHECK(pool.has_pages() == pool.caches());
  CHECK_THROWS_SAYING(subject(on_plain, wanted), std::invalid_argument, "overflow needs the backing pages");
  CHECK_THROWS_SAYING(subject({kind::pinned, true}, wanted), std::invalid_argument, "only device pools");
  CHECK_THROWS_SAYING(subject({kind::device, false}, wanted), std::invalid_argument, "cache must be true");
}

TEST_CASE("overflow is off unless the property or CUPOOL_OVERFLOW_SIZE asks for it") {
  checked_rig gpu;
  const subject usual = cached_pool_on(backing::pages, capped_at(32 * MiB));
  CHECK_THROWS_AS(usual.allocate(nullptr, 48 * MiB), out_of_memory);
  const scoped_setting preference{"CUPOOL_BACKING", ""}, size_from_shell{"CUPOOL_OVERFLOW_SIZE", "16MiB"};
  const subject pool{{kind::device, true}, capped_at(32 * MiB)};
  CHECK_THROWS_AS(pool.allocate(nullptr, 50 * MiB), out_of_memory);
  pool.free(nullptr, pool.allocate(nullptr, 48 * MiB));
  CHECK(subject{on_plain}.is_plain());
  const scoped_setting nonsense{"CUPOOL_OVERFLOW_SIZE", "plenty"};
  CHECK_THROWS_SAYING(subject(on_pages), std::invalid_argument, "CUPOOL_OVERFLOW_SIZE is \"plenty\"");
}
