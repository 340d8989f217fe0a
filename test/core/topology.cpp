// Several GPUs, several NUMA nodes and older drivers, in simulation.
#include <core/simulated.hpp>
#include <optional>
#include <src/driver/native_pool.hpp>

using namespace cupool;
using namespace cupool::test;

TEST_CASE("a pinned pool goes to the node nearest the current GPU, or shows where it went instead") {
  simulator::machine_description description = with_gpus(2);
  description.numa_nodes = "0-1,4";
  description.gpus[1].numa_node = 1;
  int expected = 1;
  SECTION("the node is usable") {}
  SECTION("the GPU reports no node") { description.gpus[1].numa_node = -1, expected = 0; }
  SECTION("its node is refused") { description.refused_nodes = {1, 0}, expected = 4; }
  SECTION("all are refused") { description.refused_nodes = {0, 1, 4}, expected = -1; }
  checked_machine machine{description};
  CHECK(default_pinned_pool(1).numa_id() == expected);
  machine.set_device(1);
  const pinned_memory_pool pool;
  CHECK(pool.numa_id() == expected);
  CHECK((pool.is_accessible_from(0) && pool.is_accessible_from(1)));
}

TEST_CASE("a named node is never replaced by another") {
  simulator::machine_description description;
  description.numa_nodes = "0-1";
  description.refused_nodes = {1};
  const checked_machine machine{description};
  CHECK_THROWS_WITH(pinned_memory_pool{numa_node{3}},
                    "cupool: cannot create a pinned pool on NUMA node 3: this machine has nodes 0 and 1");
  CHECK_THROWS_SAYING(pinned_memory_pool{numa_node{1}}, cuda_error, "NUMA node 1: cuMemPoolCreate failed");
  CHECK_THROWS_SAYING(managed_memory_pool{location::numa(2)}, std::invalid_argument, "nodes 0 and 1");
}

TEST_CASE("a machine that lacks managed pools says why") {
  simulator::machine_description description = with_gpus(2);
  const char* reason = "need a CUDA 13 driver, and this one is for CUDA 12.9";
  SECTION("CUDA 12") { description.driver_version = 12090; }
  SECTION("no concurrent access") {
    description.gpus[0].concurrent_managed_access = false;
    reason = "device 0 lacks concurrent managed access";
  }
  SECTION("none on another GPU") {
    description.gpus[1].concurrent_managed_access = false;
    reason = "device 1 lacks concurrent managed access";
  }
  const checked_machine machine{description};
  CHECK(!managed_memory_pool::is_supported());
  CHECK_THROWS_SAYING(managed_memory_pool{}, cuda_error, reason);
}

TEST_CASE("a GPU that lacks host memory pools gets no pinned pool, and no access to another's") {
  simulator::machine_description description = with_gpus(2);
  description.driver_version = GENERATE(12090, 13000);
  description.gpus[1].numa_memory_pools = description.gpus[1].host_memory_pools = false;
  checked_machine machine{description};
  const char* const reason = "device 1 does not support host memory pools";
  const pinned_memory_pool usable;
  CHECK(!usable.is_accessible_from(1));
  CHECK_THROWS_SAYING(usable.enable_access_from(1), cuda_error, reason);
  machine.set_device(1);
  CHECK_THROWS_SAYING(pinned_memory_pool{}, cuda_error, reason);
  CHECK_THROWS_SAYING(pinned_memory_pool{numa_node{0}}, cuda_error, reason);
  CHECK(device_memory_pool{}.device() == 1);
}

TEST_CASE("a GPU that has host memory pools on no particular node gets one of those") {
  simulator::machine_description description;
  description.gpus[0].numa_memory_pools = false;
  const checked_machine machine{description};
  CHECK(pinned_memory_pool{}.numa_id() == -1);
}

TEST_CASE("a CUDA 12 driver serves a green context's stream") {
  simulator::machine_description description;
  description.driver_version = 12090;
  checked_machine machine{description};
  const subject pool{{kind::device, true}};
  machine.set_context(machine.create_green_context());
  CUstream stream = machine.create_stream();
  pool.free(stream, pool.allocate(stream, MiB));
  CHECK(pool.drains());
}

TEST_CASE("a GPU that lacks pools, fabric handles or peer access says so") {
  simulator::machine_description description = with_gpus(2);
  description.gpus[1].memory_pools = description.gpus[1].peer_access = false;
  const checked_machine machine{description};
  CHECK_THROWS_SAYING(device_memory_pool{1}, cuda_error, "device 1 does not support memory pools");
  CHECK_THROWS_SAYING(device_memory_pool{0}.enable_access_from(1), cuda_error, "no peer access to device 0");
  memory_pool_properties fabric;
  fabric.allocation_handle_type = cudaMemHandleTypeFabric;
  CHECK_THROWS_SAYING(device_memory_pool{fabric}, cuda_error, "does not support fabric handles");
}

TEST_CASE("a pool that gets a destroyed pool's handle has no peers") {
  checked_machine machine{with_gpus(3)};
  std::optional<device_memory_pool> pool{0};
  pool->enable_access_from(1);
  pool->enable_access_from(2);
  pool->disable_access_from(2);
  CHECK((pool->is_accessible_from(1) && !pool->is_accessible_from(2)));
  CUmemoryPool handle = pool->get();
  SECTION("someone else's pool, after cupool's") {
    pool.reset();
    CUmemoryPool next = create_driver_pool();
    CHECK((next == handle && !detail::has_access(next, 1)));
    detail::driver().pool_destroy(next);
  }
  SECTION("cupool's, after someone else's") {
    handle = create_driver_pool();
    detail::set_access(handle, 1, detail::permission::granted);
    detail::driver().pool_destroy(handle);
    const device_memory_pool next{0};
    CHECK((next.get() == handle && !next.is_accessible_from(1)));
  }
}

TEST_CASE("each device has its own default pool, and the current device stays as it was") {
  checked_machine machine{with_gpus(2)};
  machine.set_device(1);
  CHECK(device_memory_resource{}.pool() == default_device_pool(1));
  const subject first{detail::sliced_resource{device_memory_resource{default_device_pool(0)}}};
  CHECK(default_device_pool(0).device() == 0);
  first.free(CU_STREAM_LEGACY, first.allocate(cpu, MiB));
  CHECK(first.drains());
  CHECK(machine.device() == 1);
}

TEST_CASE("the legacy streams of two devices are told apart") {
  checked_machine machine{with_gpus(2)};
  const subject pool{{kind::pinned, true}};
  pool.earn_allowance(CU_STREAM_LEGACY);
  void* const first = pool.allocate(CU_STREAM_LEGACY, MiB);
  machine.keep_busy(CU_STREAM_LEGACY, 100);
  machine.write(CU_STREAM_LEGACY, first, MiB, 1);
  pool.free(CU_STREAM_LEGACY, first);
  machine.set_device(1);
  void* const second = pool.allocate(CU_STREAM_LEGACY, MiB);
  machine.expect_unused(CU_STREAM_LEGACY, second, MiB);
  pool.free(CU_STREAM_LEGACY, second);
  CHECK(pool.drains());
}
