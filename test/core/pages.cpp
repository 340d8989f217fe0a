// What pages do that the driver's pool does not: moving, and passing between streams.
#include <core/scattered.hpp>
#include <core/steps.hpp>
#include <src/base/surroundings.hpp>

using namespace cupool;
using namespace cupool::test;

namespace {

constexpr std::size_t piece = scattered_pool::piece, all_gaps = scattered_pool::all_gaps;

/// The first stream allocates, the second uses and frees, and the first then follows it.
void fork_and_join(rig& gpu, const subject& pool, CUstream first, CUstream second, std::size_t bytes) {
  void* const block = pool.allocate(first, bytes);
  gpu.write(first, block, bytes, 3);
  gpu.wait(second, first);
  gpu.busy(second, 10);
  gpu.expect(second, block, bytes, 3);
  pool.free(second, block);
  gpu.wait(first, second);
}

}  // namespace

TEST_CASE("free pages move to a large block while earlier work still uses their old addresses", "[moves]") {
  checked_rig gpu;
  CUstream stream = gpu.stream();
  const scattered_pool all{stream};
  if (GENERATE(false, true)) all.pool.earn_allowance(stream);
  const std::size_t before = all.reserved();
  for (void* block : all.kept) gpu.write(stream, block, piece, 1);
  for (void* block : all.gaps) gpu.write(stream, block, piece, 2);
  // The tool would wait for a blocked kernel.
  const bool blocked = !detail::under_compute_sanitizer();
  if (blocked) gpu.block(stream);
  for (void* block : all.gaps) gpu.expect(stream, block, piece, 2);
  all.open_gaps();

  void* const large = all.pool.allocate(stream, all_gaps);
  CHECK(all.reserved() == before);
  gpu.write(stream, large, all_gaps, 4);
  void* const another = all.pool.allocate(stream, piece);  // A miss, which unmaps what it may.
  gpu.write(stream, another, piece, 5);
  if (blocked) CHECK(gpu.is_busy(stream));
  gpu.unblock();

  gpu.expect(stream, large, all_gaps, 4);
  for (void* block : all.kept) gpu.expect(stream, block, piece, 1);
  all.pool.free(stream, large);
  all.pool.free(stream, another);
  all.free_the_rest();
  CHECK(all.pool.drains());
}

TEST_CASE("mapping, unmapping and releasing pages wait for no running kernel") {
  checked_rig gpu;
  CUstream stream = gpu.stream();
  CUstream blocked = gpu.stream();
  const scattered_pool all{stream};
  for (void* block : all.gaps) gpu.write(stream, block, piece, 1);
  all.open_gaps();
  gpu.block(blocked);
  void* const moved = all.pool.allocate(stream, all_gaps + piece);
  gpu.write(stream, moved, all_gaps + piece, 2);
  all.pool.free(stream, moved);
  gpu.synchronize(stream);
  all.pool.trim(all_gaps);
  CHECK(all.reserved() == all_gaps);
  CHECK(gpu.is_busy(blocked));
  all.free_the_rest();
}

TEST_CASE("a page that has moved still waits for the work at its old address", "[moves]") {
  checked_rig gpu;
  CUstream stream = gpu.stream();
  const scattered_pool all{stream};
  gpu.busy(stream);
  for (void* block : all.gaps) gpu.write(stream, block, piece, 0xee);
  all.open_gaps();
  void* const unused = all.pool.allocate(stream, all_gaps);
  all.pool.free(cpu, unused);

  CUstream other = GENERATE(true, false) ? gpu.stream() : nullptr;
  CUstream worker = other != nullptr ? other : gpu.stream();
  void* const next = all.pool.allocate(other, all_gaps);
  gpu.write(worker, next, all_gaps, 7);
  CHECK(gpu.faults() == nothing);
  gpu.expect(worker, next, all_gaps, 7);
  all.pool.free(worker, next);
  all.free_the_rest();
  CHECK(all.pool.drains());
}

TEST_CASE("a graph's pages neither move nor go while it lives", "[moves]") {
  checked_rig gpu;
  CUstream stream = gpu.stream();
  const scattered_pool all{stream};
  all.open_gaps();
  gpu.synchronize(stream);
  const std::size_t before = all.reserved();

  gpu.begin_capture(stream);
  void* const scratch = all.pool.allocate(stream, all_gaps);
  gpu.write(stream, scratch, all_gaps, 1);
  gpu.expect(stream, scratch, all_gaps, 1);
  all.pool.free(stream, scratch);
  const rig::graph executable = finish(gpu, stream);
  CHECK(all.reserved() == before);

  all.pool.trim();
  void* const large = all.pool.allocate(stream, all_gaps + piece);
  gpu.write(stream, large, all_gaps + piece, 2);
  gpu.launch(executable, stream);
  gpu.expect(stream, large, all_gaps + piece, 2);
  all.pool.free(stream, large);
  gpu.destroy(executable);
  all.free_the_rest();
  CHECK(gpu.eventually([&] { return all.pool.drains(); }));
}

TEST_CASE("a trim releases the free pages between live blocks, behind their work", "[moves]") {
  checked_rig gpu;
  CUstream stream = gpu.stream();
  const scattered_pool all{stream};
  for (void* block : all.kept) gpu.write(stream, block, piece, 1);
  for (void* block : all.gaps) write_late(gpu, stream, block, piece);
  all.open_gaps();
  all.pool.trim();
  CHECK(all.reserved() == all_gaps);
  for (void* block : all.kept) gpu.expect(stream, block, piece, 1);
  all.free_the_rest();
}

TEST_CASE("a pool on pages that ends unmaps nothing that is still in use", "[moves]") {
  checked_rig gpu;
  CUstream stream = gpu.stream();
  {
    const subject pool = cached_pool_on(backing::pages);
    void* const block = pool.allocate(stream, all_gaps);
    write_late(gpu, stream, block, all_gaps);
    pool.free(stream, block);
  }
  CHECK(gpu.faults() == nothing);
  subject{on_pages}.trim();
  CHECK(no_pool_is_ending());
}

TEST_CASE(
    "finished pages pass to another stream at their addresses, while the first stays busy beside them") {
  checked_rig gpu;
  const subject pool = cached_pool_on(backing::pages);
  CUstream first = gpu.stream();
  CUstream second = gpu.stream();
  pool.free(first, pool.allocate(first, 256 * MiB));
  gpu.synchronize(first);
  gpu.block(first);
  pool.free(first, pool.allocate(first, 2 * MiB));
  const std::uint64_t calls = pool.statistics().driver_calls;
  pool.free(second, pool.allocate(second, 254 * MiB));
  CHECK(pool.statistics().driver_calls == calls);
}

TEST_CASE("a stream with no work of its own grows, and does not wait for another's pages") {
  checked_rig gpu;
  const subject pool = cached_pool_on(backing::pages);
  CUstream slow = gpu.stream();
  CUstream idle = gpu.stream();
  void* const pending = pool.allocate(slow, 128 * MiB);
  gpu.block(slow);
  pool.free(slow, pending);
  pool.free(idle, pool.allocate(idle, 128 * MiB));
  CHECK(gpu.is_busy(slow));
  CHECK(pool.statistics().cached_bytes == 256 * MiB);  // Both on pages.
}

TEST_CASE("a CPU that runs ahead reuses the pages that its stream follows, and takes no more") {
  checked_rig gpu;
  const subject pool = cached_pool_on(backing::pages);
  CUstream first = gpu.stream();
  CUstream second = gpu.stream();
  for (int step = 0; step < 10; ++step) fork_and_join(gpu, pool, first, second, 128 * MiB);
  CHECK(pool.statistics().peak_reserved_bytes == 128 * MiB);
}

TEST_CASE("while the GPU waits for the CPU, a pool on pages neither hangs nor piles up memory") {
  checked_rig gpu;
  const subject pool = cached_pool_on(backing::pages);
  CUstream first = gpu.stream();
  CUstream second = gpu.stream();
  gpu.block(first);
  for (int step = 0; step < 20; ++step) fork_and_join(gpu, pool, first, second, 128 * MiB);
  CHECK(gpu.is_busy(first));
  CHECK(pool.statistics().peak_reserved_bytes == 128 * MiB);
  gpu.unblock();
  CHECK(gpu.faults() == nothing);
  CHECK(pool.drains());
}

TEST_CASE("blocks fill a limit to its last byte, wherever the pages end") {
  checked_rig gpu;
  const std::size_t limit = GENERATE(5 * MiB, 9 * MiB + 1536, 101 * MiB);
  const subject pool = cached_device_pool(capped_at(limit));
  CUstream stream = GENERATE(true, false) ? gpu.stream() : nullptr;
  const std::size_t third = limit / 3 / 512 * 512;
  for (int round = 0; round < 2; ++round) {
    const std::vector<void*> blocks{pool.allocate(stream, third), pool.allocate(stream, third),
                                    pool.allocate(stream, limit - 2 * third)};
    CHECK_THROWS_AS(pool.allocate(stream, 1), out_of_memory);
    CHECK(pool.statistics().cached_bytes < (pool.has_pages() ? 2 * MiB : 1));  // The rest of a page.
    CHECK(pool.inconsistency() == nothing);
    for (void* block : blocks) pool.free(stream, block);
  }
  CHECK(pool.drains());
}

TEST_CASE("a full pool moves pages, and so serves what its gaps add up to") {
  checked_rig gpu;
  CUstream stream = gpu.stream();
  const scattered_pool all{stream, capped_at(2 * all_gaps)};
  all.open_gaps();
  CUstream other = GENERATE(true, false) ? stream : gpu.stream();
  all.pool.free(other, all.pool.allocate(other, all_gaps));
  CHECK(all.pool.statistics().peak_reserved_bytes == 2 * all_gaps);
  all.free_the_rest();
}
