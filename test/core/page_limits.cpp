// Pages on machines that the GPU cannot stand for: a failing driver, little room, and several GPUs.
#include <array>
#include <cmath>
#include <core/probe.hpp>
#include <core/scattered.hpp>
#include <core/settings.hpp>
#include <core/simulated.hpp>
#include <thread>

using namespace cupool;
using namespace cupool::test;

namespace {

constexpr std::size_t piece = scattered_pool::piece, all_gaps = scattered_pool::all_gaps;

}  // namespace

TEST_CASE("a failure at any point of a move or a growth loses no page, no address and no order") {
  checked_machine machine;
  const std::string call = GENERATE("cuMemCreate", "cuMemMap", "cuMemSetAccess");
  const int spared = call == "cuMemSetAccess" ? 0 : GENERATE(0, 1, 3);
  const bool undo_fails = GENERATE(false, true);
  CAPTURE(call, spared, undo_fails);
  CUstream stream = machine.create_stream();
  const scattered_pool all{stream};
  machine.keep_busy(stream, 100);
  for (void* block : all.gaps) machine.write(stream, block, piece, 1);
  all.open_gaps();
  const simulator::census before = machine.count();

  machine.fail(call, CUDA_ERROR_UNKNOWN, 1, spared);
  if (undo_fails) machine.fail("cuMemUnmap", CUDA_ERROR_UNKNOWN, 2);
  CHECK_THROWS_SAYING(all.pool.allocate(stream, all_gaps + piece), cuda_error, call + " failed");
  all.pool.access().validate();
  CHECK(machine.count().page_bytes == before.page_bytes);
  CHECK((undo_fails || machine.count().mappings == before.mappings));
  CHECK(all.pool.statistics().cached_bytes == all_gaps);

  void* const elsewhere = all.pool.allocate(cpu, piece);
  machine.expect_unused(nullptr, elsewhere, piece);
  void* const large = all.pool.allocate(stream, all_gaps);
  machine.write(stream, large, all_gaps, 2);
  CHECK(all.reserved() == 2 * all_gaps + piece);
  all.pool.free(cpu, elsewhere);
  all.pool.free(stream, large);
  all.free_the_rest();
  CHECK(all.pool.drains());
}

TEST_CASE("pages that the driver would not unmap stay counted, and go at the next trim") {
  checked_machine machine;
  const subject pool{on_pages};
  pool.free(cpu, pool.allocate(cpu, piece));
  machine.fail("cuMemUnmap", CUDA_ERROR_UNKNOWN, 1000);
  pool.trim();
  CHECK(pool.statistics().reserved_bytes == piece);
  machine.fail("cuMemUnmap", CUDA_SUCCESS, 0);
  CHECK(pool.drains());
}

TEST_CASE("a full device makes a pool move pages, and a request beyond it leaves the device as it was") {
  simulator::machine_description description;
  description.gpus[0].memory = 2 * all_gaps;
  checked_machine machine{description};
  CUstream stream = machine.create_stream();
  const scattered_pool all{stream};
  all.open_gaps();
  const std::size_t too_much = GENERATE(all_gaps + 2 * MiB, 2 * all_gaps, 1024 * all_gaps);
  CHECK_THROWS_AS(all.pool.allocate(stream, too_much), out_of_memory);
  CHECK(machine.count().page_bytes == all.reserved());
  all.pool.free(stream, all.pool.allocate(stream, all_gaps));
  all.free_the_rest();
}

TEST_CASE("without virtual memory or address space, pages are refused by name and otherwise fall back") {
  simulator::machine_description description;
  const char* reason = "no address space left";
  SECTION("no virtual memory") {
    description.gpus[0].virtual_memory = false;
    reason = "device 0 does not support virtual memory management";
  }
  SECTION("no address space") { description.address_space = 64 * MiB; }
  const checked_machine machine{description};
  CHECK_THROWS_SAYING(subject{on_pages}, cuda_error, reason);
  CHECK(detail::pool_access::create(kind::device, 0, {}, backing::pages).backing() == backing::driver_pool);
  const scoped_setting environment{"CUPOOL_BACKING", "pages"};
  const subject pool{{kind::device, true}};
  CHECK(!pool.has_pages());
  pool.free(cpu, pool.allocate(cpu, piece));
}

TEST_CASE("a pool makes do with small ranges, and is exhausted when the address space is") {
  simulator::machine_description description;
  description.largest_range = 400 * MiB;
  description.address_space = 1024 * MiB;
  checked_machine machine{description};
  const subject pool{on_pages};
  CUstream stream = machine.create_stream();
  std::vector<void*> blocks(7);
  for (void*& block : blocks) machine.write(stream, block = pool.allocate(stream, 100 * MiB), 100 * MiB, 1);
  CHECK(machine.count().ranges >= 3);
  CHECK_THROWS_AS(pool.allocate(stream, 400 * MiB), out_of_memory);
  for (void* block : blocks) pool.free(stream, block);
  CHECK(pool.drains());
}

TEST_CASE("a peer reaches present, future and moved pages until it is revoked") {
  checked_machine machine{with_gpus(3)};
  CUstream stream = machine.create_stream();
  const scattered_pool all{stream};
  const memory_pool_base& pool = all.pool.pool();
  CHECK((pool.is_accessible_from(0) && !pool.is_accessible_from(1)));
  machine.fail("cuMemSetAccess", CUDA_ERROR_UNKNOWN, 1, 3);
  CHECK_THROWS_AS(pool.enable_access_from(2), cuda_error);
  CHECK(!pool.is_accessible_from(2));

  pool.enable_access_from(1);
  all.open_gaps();
  auto* const large = static_cast<char*>(all.pool.allocate(stream, all_gaps + piece));
  const std::vector<void*> places{all.kept.front(), all.kept.back(), large, large + all_gaps + piece - 1};
  CHECK(pool.is_accessible_from(1));
  for (void* place : places) CHECK((machine.can_reach(1, place) && !machine.can_reach(2, large)));

  pool.disable_access_from(1);
  CHECK(!pool.is_accessible_from(1));
  for (void* place : places) CHECK((machine.can_reach(0, place) && !machine.can_reach(1, place)));
  void* const later = all.pool.allocate(stream, piece);
  CHECK(!machine.can_reach(1, later));
  all.pool.free(stream, later);
  all.pool.free(stream, large);
  all.free_the_rest();
}

TEST_CASE("a request that fails does not make a pool grow where it could move pages") {
  simulator::machine_description description;
  description.gpus[0].memory = 1024 * MiB;
  checked_machine machine{description};
  CUstream stream = machine.create_stream();
  const scattered_pool all{stream};
  CHECK_THROWS_AS(all.pool.allocate(stream, GENERATE(1000 * MiB, detail::largest_request)), out_of_memory);
  all.open_gaps();
  all.pool.free(stream, all.pool.allocate(stream, all_gaps));
  CHECK(all.reserved() == 2 * all_gaps);
  all.free_the_rest();
}

TEST_CASE("a driver that has no memory for a mapping is exhaustion, and no error") {
  checked_machine machine;
  const subject pool{on_pages};
  machine.fail(GENERATE("cuMemCreate", "cuMemMap", "cuMemSetAccess"), CUDA_ERROR_OUT_OF_MEMORY, 1000);
  machine.fail("cuMemAllocFromPoolAsync", CUDA_ERROR_OUT_OF_MEMORY, 1000);
  CHECK_THROWS_AS(pool.allocate(cpu, piece), out_of_memory);
  CHECK(pool.statistics().reserved_bytes == 0);
}

TEST_CASE("two threads that map at once keep no more than the threshold") {
  checked_machine machine;
  memory_pool_properties properties;
  properties.release_threshold = 256 * MiB;
  const subject pool{on_pages, properties};
  CUstream first = machine.create_stream();
  CUstream second = machine.create_stream();
  bool has_met = false;
  const std::uint64_t before = machine.calls("cuMemCreate");
  machine.before_blocking_calls([&] {
    if (machine.calls("cuMemCreate") == before || std::exchange(has_met, true)) return;
    std::thread{[&] { pool.free(second, pool.allocate(second, 200 * MiB)); }}.join();
  });
  pool.free(first, pool.allocate(first, 200 * MiB));
  machine.before_blocking_calls({});
  machine.synchronize_all();
  CHECK(has_met);
  CHECK(pool.pool().attribute(attributes::reserved_mem_current) == 200 * MiB);
}

TEST_CASE(
    "under a lowered threshold, a free waits only on a stream, and only for a page that it can release") {
  checked_machine machine;
  const subject pool{on_pages};
  CUstream stream = machine.create_stream();
  void* const kept = pool.allocate(stream, 4 * MiB + KiB);
  void* const beside_it = pool.allocate(stream, 3 * MiB / 2);
  void* const apart = pool.allocate(stream, piece);
  pool.pool().set_attribute(attributes::release_threshold, 0);
  machine.keep_busy(stream, 100);
  pool.free(stream, beside_it);
  for (const std::size_t bytes : {4 * KiB, 3 * MiB / 2}) pool.free(stream, pool.allocate(stream, bytes));
  pool.free(cpu, apart);
  CHECK(machine.is_busy(stream));
  pool.free(stream, kept);
  CHECK(machine.count().page_bytes == 0);
}

TEST_CASE("the pieces of a large run keep no room for all of its stamps") {
  checked_machine machine;
  memory_pool_properties properties;
  properties.initial_pool_size = 8192 * MiB;
  const subject pool{on_pages, properties};
  std::vector<void*> blocks(200);
  for (void*& block : blocks) block = pool.allocate(cpu, MiB);
  const std::size_t room = inside(pool, [](auto& cache) CUPOOL_LOCKED {
    std::size_t sum = 0;
    for (const auto& [base, item] : cache.store.all()) sum += item.stamps.capacity();
    return sum;
  });
  CHECK(room <= 2 * properties.initial_pool_size / detail::zone);
  for (void* block : blocks) pool.free(cpu, block);
}

TEST_CASE("no page is created while the driver's pool has the room that the limit leaves") {
  checked_machine machine;
  memory_pool_properties properties = capped_at(1024 * MiB);
  properties.release_threshold = 512 * MiB;
  const subject pool{on_pages, properties};
  CUstream busy = machine.create_stream(), other = machine.create_stream();
  machine.keep_busy(busy, 1000);
  pool.free(busy, pool.allocate(busy, 1000 * MiB));
  pool.free(other, pool.allocate(other, 500 * MiB));
  CHECK(pool.statistics().peak_reserved_bytes <= 1152 * MiB);
}

TEST_CASE("a request whose pages the driver refuses leaves no slack behind") {
  checked_machine machine;
  CUstream stream = machine.create_stream();
  const scattered_pool all{stream};
  machine.fail("cuMemCreate", CUDA_ERROR_OUT_OF_MEMORY, 1000);
  CHECK_THROWS_AS(all.pool.allocate(stream, 1000 * MiB), out_of_memory);
  machine.fail("cuMemCreate", CUDA_SUCCESS, 0);
  machine.advance(1000);
  all.open_gaps();
  all.pool.free(stream, all.pool.allocate(stream, all_gaps));
  CHECK(all.reserved() == 2 * all_gaps);
  all.free_the_rest();
}

TEST_CASE("a request of a known size for which live blocks leave the card no room waits for nothing") {
  simulator::machine_description description;
  description.gpus[0].memory = 1024 * MiB;
  checked_machine machine{description};
  const subject pool{on_pages};
  CUstream busy = machine.create_stream();
  void* const kept = pool.allocate(cpu, 600 * MiB);
  machine.keep_busy(busy, 1000);
  pool.free(busy, pool.allocate(busy, 100 * MiB));
  CHECK_THROWS_AS(pool.allocate(cpu, 600 * MiB), out_of_memory);
  CHECK(machine.is_busy(busy));
  pool.free(cpu, kept);
}

TEST_CASE("the old ends of a carried block wait for their copy") {
  checked_machine machine;
  const subject pool{on_pages};
  CUstream stream = machine.create_stream();
  pool.free(stream, pool.allocate(stream, 512 * MiB));
  // These three lie across its pages.
  std::array<void*, 3> blocks{pool.allocate(stream, 20 * MiB), pool.allocate(stream, 400 * MiB),
                              pool.allocate(stream, 92 * MiB)};
  machine.synchronize(stream);
  const void* const before = blocks[1];
  machine.keep_busy(stream, 1000);
  machine.write(stream, blocks[1], 400 * MiB, 1);
  REQUIRE(pool.resize(stream, blocks[1], 400 * MiB, 450 * MiB));
  REQUIRE(blocks[1] != before);
  std::vector<void*> others(40);
  for (void*& other : others) machine.expect_unused(nullptr, other = pool.allocate(cpu, 2 * MiB), 2 * MiB);
  for (void* other : others) pool.free(cpu, other);
  for (void* live : blocks) pool.free(stream, live);
}
