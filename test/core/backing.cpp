// Which backing a pool gets, and what its figures say on pages.
#include <core/fixture.hpp>
#include <core/settings.hpp>
#include <src/driver/native_pool.hpp>

using namespace cupool;
using namespace cupool::test;

namespace {

/// A pool that pages cannot serve, and a word of the reason.
struct unsuitable {
  variant which;
  cudaMemAllocationHandleType handles;
  const char* reason;

  [[nodiscard]] subject make(backing wanted) const {
    memory_pool_properties properties;
    properties.allocation_handle_type = handles;
    return subject{{which.memory, which.cache, wanted}, properties};
  }
};

}  // namespace

TEST_CASE("a pool is on the driver's pool unless its properties or the environment say pages") {
  checked_rig gpu;
  const scoped_setting cache{"CUPOOL_CACHE", "1"};
  const auto backing_of = [](backing wanted) {
    return subject{{kind::device, true, wanted}}.pool().backing();
  };
  for (const char* usual : {"", "automatic", "driver_pool"}) {
    const scoped_setting environment{"CUPOOL_BACKING", usual};
    CHECK(backing_of(backing::automatic) == backing::driver_pool);
    CHECK(backing_of(backing::pages) == backing::pages);
  }
  const scoped_setting environment{"CUPOOL_BACKING", "pages"};
  CHECK(backing_of(backing::automatic) == backing::pages);
  CHECK(backing_of(backing::driver_pool) == backing::driver_pool);
  const device_memory_pool owner;
  CHECK(subject::over(owner.get()).pool().backing() == backing::driver_pool);
}

TEST_CASE("a pool that pages cannot serve is refused them by name, and keeps the driver's pool otherwise") {
  checked_rig gpu;
  const unsuitable pool =
      GENERATE(unsuitable{{kind::pinned, true}, cudaMemHandleTypeNone, "only device pools"},
               unsuitable{{kind::managed, true}, cudaMemHandleTypeNone, "only device pools"},
               unsuitable{{kind::device, false}, cudaMemHandleTypeNone, "cache must be true"},
               unsuitable{{kind::device, true}, cudaMemHandleTypeFabric, "only by descriptor"});
  if_supported(pool.which);
  CHECK_THROWS_SAYING(pool.make(backing::pages), std::invalid_argument, pool.reason);
  const scoped_setting environment{"CUPOOL_BACKING", "pages"};
  // Its program may export handles, which pages have not.
  unsuitable by_default = pool;
  if (pool.handles != cudaMemHandleTypeNone) by_default.handles = cudaMemHandleTypePosixFileDescriptor;
  CHECK(by_default.make(backing::automatic).pool().backing() == backing::driver_pool);
}

TEST_CASE("a backing that does not exist is named in the error") {
  checked_rig gpu;
  CHECK_THROWS_SAYING(
      (subject{{kind::device, true, static_cast<backing>(77)}}),  // NOLINT(*EnumCastOutOfRange)
      std::invalid_argument, "backing 77");
  const scoped_setting environment{"CUPOOL_BACKING", "page"};
  CHECK_THROWS_SAYING(device_memory_pool{}, std::invalid_argument,
                      "CUPOOL_BACKING is \"page\", but must be pages");
}

TEST_CASE("a program that names pages still runs when the environment switches the cache off") {
  checked_rig gpu;
  const scoped_setting environment{"CUPOOL_CACHE", "0"};
  const subject pool{on_pages};
  CHECK(pool.pool().backing() == backing::driver_pool);
  pool.free(cpu, pool.allocate(cpu, MiB));
  CHECK(pool.statistics().driver_calls == 2);
}

TEST_CASE("statistics, attributes and snapshots count pages, and the driver's pool has none of them") {
  checked_rig gpu;
  const subject pool = cached_pool_on(backing::pages);
  const memory_pool_base& handle = pool.pool();
  CUstream stream = gpu.stream();
  void* const small = pool.allocate(stream, KiB);
  CHECK(pool.statistics().reserved_bytes == 2 * MiB);
  pool.free(stream, pool.allocate(stream, 41 * MiB));

  const pool_statistics now = pool.statistics();
  CHECK((now.reserved_bytes == 44 * MiB && now.live_bytes + now.cached_bytes == now.reserved_bytes));
  CHECK(now.driver_calls == 12);
  std::size_t in_segments = 0;
  for (const segment_info& segment : handle.snapshot().segments) in_segments += segment.size;
  CHECK(in_segments == 44 * MiB);
  CHECK(handle.attribute(attributes::reserved_mem_current) == 44 * MiB);
  CHECK(handle.attribute(attributes::used_mem_current) == 44 * MiB);
  CHECK(handle.attribute(attributes::release_threshold) == SIZE_MAX);
  CHECK(detail::read_attribute(handle.get(), CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) == 0);

  pool.trim();
  CHECK(pool.statistics().reserved_bytes == 2 * MiB);
  CHECK(pool.statistics().peak_reserved_bytes == 44 * MiB);
  handle.set_attribute(attributes::reserved_mem_high, 0);
  CHECK(pool.statistics().peak_reserved_bytes == 2 * MiB);
  CHECK(handle.attribute(attributes::used_mem_high) == 44 * MiB);
  pool.free(stream, small);
  CHECK(pool.drains());
}

TEST_CASE("the initial size of a pool on pages serves any stream and size with no further driver call") {
  checked_rig gpu;
  memory_pool_properties properties;
  properties.initial_pool_size = 63 * MiB;
  const subject pool = cached_pool_on(backing::pages, properties);
  const pool_statistics before = pool.statistics();
  CHECK(before.reserved_bytes == 64 * MiB);
  std::vector<void*> blocks;
  for (const std::size_t bytes : {KiB, 30 * MiB, MiB, 30 * MiB})
    blocks.push_back(pool.allocate(gpu.stream(), bytes));
  CHECK(pool.statistics().driver_calls == before.driver_calls);
  for (void* block : blocks) pool.free(cpu, block);
  CHECK(pool.drains());
}
