// What is particular to pools on plain allocations.
#include <core/steps.hpp>
#include <optional>

using namespace cupool;
using namespace cupool::test;

namespace {

subject plain_pool(const memory_pool_properties& properties = {}) {
  subject made{{GENERATE(kind::device, kind::pinned, kind::managed), true, backing::plain}, properties};
  if (!made.caches()) SKIP("the cache is switched off");
  return made;
}

}  // namespace

TEST_CASE(
    "a pool is on plain allocations if its properties or the environment say so, unless it is shareable") {
  checked_rig gpu;
  const variant which{GENERATE(kind::device, kind::pinned), GENERATE(true, false), backing::plain};
  const subject pool{which};
  CHECK((pool.is_plain() && pool.pool().get() == nullptr));
  memory_pool_properties shareable;
  shareable.allocation_handle_type = cudaMemHandleTypePosixFileDescriptor;
  CHECK_THROWS_SAYING((subject{which, shareable}), std::invalid_argument, "cannot be shared");
  const scoped_setting environment{"CUPOOL_BACKING", "plain"};
  CHECK(subject{{which.memory, which.cache}}.is_plain());
  CHECK(!subject{{which.memory, which.cache}, shareable}.is_plain());
}

TEST_CASE("plain allocations go back only at a trim, so that no other call waits for the device") {
  checked_rig gpu;
  memory_pool_properties properties;
  properties.release_threshold = GENERATE(0, SIZE_MAX);
  std::optional<subject> pool = plain_pool(properties);
  const subject other{{kind::device, true}};
  CUstream blocked = gpu.stream(), stream = gpu.stream();
  gpu.block(blocked);
  for (const std::size_t bytes : {KiB, 80 * MiB, 3 * MiB, 90 * MiB}) {
    pool->free(stream, pool->allocate(stream, bytes));
    pool->free(cpu, pool->allocate(cpu, bytes));
  }
  pool->pool().set_attribute(attributes::release_threshold, 0);
  const pool_statistics now = pool->statistics();
  CHECK(now.reserved_bytes == now.peak_reserved_bytes);
  CHECK(pool->pool().attribute(attributes::reserved_mem_current) == now.cached_bytes);
  pool.reset();
  CHECK(gpu.is_busy(blocked));
  CHECK(!no_pool_is_ending());
  gpu.unblock();
  other.trim();
  CHECK(no_pool_is_ending());
}

TEST_CASE("a plain allocation is cut up for any streams and sizes, and joins again") {
  checked_rig gpu;
  memory_pool_properties properties;
  properties.initial_pool_size = 64 * MiB;
  const subject pool = plain_pool(properties);
  std::vector<std::pair<CUstream, void*>> blocks;
  for (const std::size_t bytes : {10 * MiB, 30 * MiB, 2 * MiB, 20 * MiB}) {
    CUstream stream = gpu.stream();
    blocks.emplace_back(stream, pool.allocate(stream, bytes));
    gpu.write(stream, blocks.back().second, bytes, 1);
  }
  for (const auto& [stream, block] : blocks) pool.free(stream, block), gpu.synchronize(stream);
  void* const all = pool.allocate(cpu, 64 * MiB);
  CHECK(pool.statistics().driver_calls == 1);
  pool.trim();
  CHECK(pool.statistics().reserved_bytes == 64 * MiB);
  pool.free(cpu, all);
  CHECK(pool.drains());
}

TEST_CASE("a full pool on plain allocations exchanges free ones for a larger one") {
  checked_rig gpu;
  const subject pool = plain_pool(capped_at(48 * MiB));
  CUstream stream = gpu.stream(), other = gpu.stream();
  std::vector<void*> blocks(3);
  for (void*& block : blocks) write_late(gpu, stream, block = pool.allocate(stream, 16 * MiB), 16 * MiB);
  for (void* block : blocks) pool.free(stream, block);
  void* const large = pool.allocate(other, 48 * MiB);
  gpu.write(other, large, 48 * MiB, 7);
  CHECK(pool.statistics().peak_reserved_bytes == 48 * MiB);
  pool.free(other, large);
  CHECK(pool.drains());
}

TEST_CASE("sizes that keep growing leave few plain allocations behind") {
  checked_rig gpu;
  const subject pool = cached_pool_on(backing::plain);
  CUstream stream = gpu.stream();
  for (std::size_t bytes = 4 * MiB; bytes <= 256 * MiB; bytes += 4 * MiB)
    pool.free(stream, pool.allocate(stream, bytes));
  CHECK(pool.statistics().reserved_bytes <= 4 * (256 * MiB));
  CHECK(pool.drains());
}

TEST_CASE("without the cache, a plain allocation goes back only after its work") {
  checked_rig gpu;
  const subject pool{{GENERATE(kind::device, kind::pinned, kind::managed), false, backing::plain}};
  CUstream stream = gpu.stream(), other = gpu.stream();
  void* const block = pool.allocate(stream, size + 1);
  CHECK(pool.statistics().reserved_bytes == size + 1);
  write_late(gpu, stream, block);
  pool.free(stream, block);
  check_new_owner(gpu, pool, other);
}

TEST_CASE("a request that could not fit anyway does not make a plain pool wait for the device") {
  checked_rig gpu;
  const subject pool = plain_pool(capped_at(48 * MiB));
  CUstream blocked = gpu.stream();
  void* const kept = pool.allocate(cpu, 32 * MiB);
  pool.free(cpu, pool.allocate(cpu, 8 * MiB));
  gpu.block(blocked);
  CHECK_THROWS_AS(pool.allocate(cpu, 24 * MiB), out_of_memory);
  CHECK(gpu.is_busy(blocked));
  gpu.unblock();
  pool.free(cpu, kept);
  CHECK(pool.drains());
}
