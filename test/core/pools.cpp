// Pools: properties, attributes, trim, wrapped pools and snapshots.
#include <core/fixture.hpp>
#include <core/settings.hpp>
#include <cstdlib>

using namespace cupool;
using namespace cupool::test;
using Catch::Matchers::ContainsSubstring;

TEST_CASE("the initial size warms this pool") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  memory_pool_properties properties;
  properties.initial_pool_size = 96 * MiB;
  const subject pool{which, properties};
  const std::size_t reserved = pool.statistics().reserved_bytes;
  CHECK(reserved >= 96 * MiB);
  CUstream stream = gpu.stream();
  pool.free(stream, pool.allocate(stream, 64 * MiB));
  CHECK(pool.statistics().peak_reserved_bytes == reserved);
}

TEST_CASE("an owned pool keeps its memory over a synchronise, and a trim releases down to its argument") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream stream = gpu.stream();
  std::vector<void*> blocks(4);
  for (void*& block : blocks) block = pool.allocate(stream, 32 * MiB);
  for (void* block : blocks) pool.free(stream, block);
  gpu.synchronize(stream);
  CHECK(pool.statistics().reserved_bytes >= 128 * MiB);
  pool.trim(64 * MiB);
  CHECK(pool.statistics().reserved_bytes == 64 * MiB);
  CHECK(pool.drains());
  CHECK(pool.statistics().peak_reserved_bytes >= 128 * MiB);
}

TEST_CASE("all eight attributes are typed and reach the driver") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject made{which};
  const memory_pool_base& pool = made.pool();
  STATIC_CHECK(std::is_same_v<decltype(pool.attribute(attributes::reuse_allow_opportunistic)), bool>);
  CHECK(pool.attribute(attributes::release_threshold) == SIZE_MAX);
  CHECK(pool.attribute(attributes::reuse_follow_event_dependencies));
  CHECK(!pool.attribute(attributes::reuse_allow_internal_dependencies));
  pool.set_attribute(attributes::reuse_allow_opportunistic, false);
  CHECK(!pool.attribute(attributes::reuse_allow_opportunistic));

  void* const p = made.allocate(cpu, 4 * MiB);
  CHECK(pool.attribute(attributes::used_mem_current) == 4 * MiB);
  CHECK(pool.attribute(attributes::reserved_mem_current) >= 4 * MiB);
  made.free(cpu, p);
  made.trim();
  CHECK(pool.attribute(attributes::used_mem_high) == 4 * MiB);
  CHECK(pool.attribute(attributes::reserved_mem_high) >= 4 * MiB);
  pool.set_attribute(attributes::reserved_mem_high, 0);
  CHECK(made.statistics().peak_reserved_bytes == 0);
  CHECK_THROWS_SAYING(pool.set_attribute(attributes::used_mem_high, 5), std::invalid_argument, "reset to 0");
}

TEST_CASE("a wrapped pool is not tuned, cached or destroyed") {
  checked_rig gpu;
  memory_pool_properties properties;
  properties.release_threshold = 12345;
  const device_memory_pool owner{properties};
  owner.set_attribute(attributes::reuse_allow_internal_dependencies, true);
  CUstream stream = gpu.stream();

  void* const p = subject::over(owner.get()).allocate(stream, 1000);
  gpu.write(stream, p, 1000, 1);
  CHECK(owner.attribute(attributes::used_mem_current) >= 1000);
  CHECK(device_memory_resource{owner.get()} == device_memory_resource{owner.get()});
  const device_memory_resource view{owner.get()};
  view.deallocate(stream, p, 1000);
  gpu.synchronize(stream);

  CHECK(owner.attribute(attributes::used_mem_current) == 0);
  CHECK(owner.attribute(attributes::release_threshold) == 12345);
  CHECK(owner.attribute(attributes::reuse_allow_internal_dependencies));
  CHECK_THROWS_AS(device_memory_resource{cudaMemPool_t{}}, std::invalid_argument);
}

TEST_CASE("a wrapped pool can be destroyed before its resource") {
  checked_rig gpu;
  detail::load_driver();
  CUmemoryPool native = create_driver_pool();
  const subject view = subject::over(native);
  view.free(cpu, view.allocate(cpu, 100));
  CHECK(detail::driver().pool_destroy(native) == CUDA_SUCCESS);
}

TEST_CASE("contradictory properties and missing places are refused with the reason") {
  checked_rig gpu;
  memory_pool_properties properties = capped_at(MiB);
  properties.initial_pool_size = 2 * MiB;
  CHECK_THROWS_SAYING(device_memory_pool{properties}, std::invalid_argument, "exceeds max_pool_size 1048576");
  properties.max_pool_size = 0;
  properties.release_threshold = MiB;
  CHECK_THROWS_SAYING(pinned_memory_pool{properties}, std::invalid_argument, "exceeds release_threshold");
  properties = {};
  properties.allocation_handle_type = cudaMemHandleTypeWin32;
  CHECK_THROWS_SAYING(device_memory_pool{properties}, std::invalid_argument, "does not exist on Linux");
  CHECK_THROWS_SAYING(device_memory_pool{99}, std::invalid_argument, "on device 99: this process sees");
  CHECK_THROWS_SAYING(default_pinned_pool(-1), std::invalid_argument, "device -1");
  CHECK_THROWS_SAYING(pinned_memory_pool{numa_node{999}}, std::invalid_argument,
                      "node 999: this machine has");
  CHECK_THROWS_SAYING(device_memory_pool{0}.disable_access_from(0), std::invalid_argument,
                      "is on that device");
}

TEST_CASE("a pinned pool is on a node, and a GPU's access to it can be revoked and granted") {
  checked_rig gpu;
  const pinned_memory_pool near;
  REQUIRE(near.numa_id() >= 0);
  const pinned_memory_pool named{numa_node{near.numa_id()}};
  CHECK(named.numa_id() == near.numa_id());
  CHECK(named.is_accessible_from(0));
  named.disable_access_from(0);
  CHECK(!named.is_accessible_from(0));
  named.enable_access_from(0);
  CHECK(named.is_accessible_from(0));
}

TEST_CASE("a managed pool takes each preferred location, and no shareable handle") {
  checked_rig gpu;
  if_supported({kind::managed, true});
  const location place = GENERATE(location::none(), location::device(0), location::host(), location::numa(0));
  const managed_memory_resource r{managed_memory_pool{place}};
  CHECK(r.pool().preferred_location() == place);
  CUstream stream = gpu.stream();
  void* const p = r.allocate(stream, MiB);
  gpu.write(stream, p, MiB, 3);
  gpu.synchronize(stream);
  gpu.expect(cpu, p, MiB, 3);
  CHECK(gpu.is_managed(p));
  r.deallocate_sync(p, MiB);

  memory_pool_properties shareable;
  shareable.allocation_handle_type = cudaMemHandleTypePosixFileDescriptor;
  CHECK_THROWS_SAYING((managed_memory_pool{place, shareable}), std::invalid_argument, "cannot be shared");
}

TEST_CASE("pinned segments are at most a tenth larger than a large request") {
  checked_rig gpu;
  const subject pool{{kind::pinned, true}};
  void* const big = pool.allocate(cpu, 128 * MiB);
  void* const next = pool.allocate(cpu, 2 * MiB);
  CHECK(pool.statistics().cached_bytes <= 2 * MiB / 10);
  pool.free(cpu, big);
  pool.free(cpu, next);
}

TEST_CASE("CUPOOL_CACHE=0 makes every block a driver allocation") {
  checked_rig gpu;
  cached_device_pool();
  const scoped_setting environment{"CUPOOL_CACHE", "0"};
  const subject pool{{kind::device, true}};
  for (int i = 0; i < 3; ++i) pool.free(cpu, pool.allocate(cpu, 100));
  CHECK(pool.statistics().driver_calls == 6);
}

TEST_CASE("a snapshot shows each block's state and stream, and reports the outstanding ones") {
  checked_rig gpu;
  const subject pool = cached_device_pool();
  CUstream stream = gpu.stream();
  CUstream blocked = gpu.stream();
  CHECK(pool.pool().snapshot().leak_report().empty());
  void* const live = pool.allocate(stream, 4 * KiB);
  void* const pending = pool.allocate(stream, 8 * KiB);
  gpu.block(blocked);
  pool.free(blocked, pending);

  const pool_snapshot snapshot = pool.pool().snapshot();
  REQUIRE(snapshot.segments.size() == (pool.has_pages() ? 2 : 1));  // The rest of the page.
  const segment_info& segment = snapshot.segments[0];
  CHECK(segment.stream == stream);
  REQUIRE(segment.blocks.size() == 3);
  CHECK((segment.blocks[0].address == live && segment.blocks[0].state == block_state::live));
  CHECK((segment.blocks[1].address == pending && segment.blocks[1].state == block_state::pending));
  CHECK(segment.blocks[2].state == block_state::free);
  const std::string free = pool.has_pages() ? "2.0 MiB" : "20.0 KiB";
  CHECK_THAT(snapshot.summary(), ContainsSubstring("4.0 KiB live, 8.0 KiB pending, " + free + " free"));
  CHECK_THAT(snapshot.leak_report(),
             ContainsSubstring("1 block of 4.0 KiB, at " + detail::readable_address(live) + ", stream 0x"));
  pool.free(stream, live);
}
