// Defaults, plain allocations, peers and decompression on machines that only the simulation has.
#include <array>
#include <core/settings.hpp>
#include <core/simulated.hpp>
#include <cupool/runtime.hpp>

using namespace cupool;
using namespace cupool::test;

namespace {

/// Has the shape of `cuda::device_ref`, which test/adapters tries where CCCL has it.
struct device_ref {
  int id;
  [[nodiscard]] int get() const { return id; }
};

memory_pool_properties backed_by(backing source) {
  memory_pool_properties properties;
  properties.backing = source;
  return properties;
}

}  // namespace

TEST_CASE("the environment sets the limit and the threshold of default pools, and of no others") {
  const checked_machine machine;
  const auto [text, bytes] =
      GENERATE(std::pair{"3145728", 3 * MiB}, std::pair{"3MiB", 3 * MiB}, std::pair{"1.5 g", 1536 * MiB},
               std::pair{" 5MB ", std::size_t{5'000'000}}, std::pair{"1.25%", 1024 * MiB},
               std::pair{" 2.5 % ", 2048 * MiB});
  const scoped_setting limit{"CUPOOL_MAX_POOL_SIZE", text}, threshold{"CUPOOL_RELEASE_THRESHOLD", "2M"};
  CHECK(default_device_pool().attribute(attributes::max_pool_size) == bytes);
  CHECK(default_managed_pool().attribute(attributes::release_threshold) == 2 * MiB);
  CHECK_THROWS_AS(pinned_memory_resource{}.allocate_sync(bytes + 1), out_of_memory);
  CHECK(device_memory_pool{}.attribute(attributes::max_pool_size) == 0);
}

TEST_CASE("a bad size in the environment is named, and a good one works afterwards") {
  const checked_machine machine;
  const char* const name = GENERATE("CUPOOL_MAX_POOL_SIZE", "CUPOOL_RELEASE_THRESHOLD");
  for (const std::string text : {"lots", "-1", "-1G", "1.5", "4GiBs", "1G 2", "0.1B", "1,5G", "99999999T",
                                 "18446744073709551616", "0%", "101%", "-5%", "%", "80%%", "nan%"}) {
    const scoped_setting bad{name, text.c_str()};
    CHECK_THROWS_SAYING(device_memory_resource{}, std::invalid_argument, name + (" is \"" + text) + "\"");
  }
  const scoped_setting good{name, "max"};
  CHECK(default_device_pool().attribute(attributes::release_threshold) == SIZE_MAX);
}

TEST_CASE("a percentage in the environment is of each device's own memory") {
  simulator::machine_description description = with_gpus(2);
  description.gpus[1].memory = 1000 * MiB;
  const checked_machine machine{description};
  const scoped_setting limit{"CUPOOL_MAX_POOL_SIZE", "80%"};
  CHECK(default_device_pool(device_ref{1}).max_pool_size() == 800 * MiB);
  CHECK(default_device_pool().max_pool_size() == 65536 * MiB);
}

TEST_CASE("a raised limit keeps a pool's peers and settings, and a failure changes nothing") {
  checked_machine machine{with_gpus(3)};
  const subject pool = cached_device_pool(capped_at(16 * MiB));
  pool.pool().enable_access_from(1);
  pool.pool().set_attribute(attributes::release_threshold, 512 * MiB);
  machine.fail(GENERATE("cuMemPoolCreate", "cuMemPoolSetAccess"), CUDA_ERROR_UNKNOWN);
  CHECK_THROWS_AS(pool.pool().set_max_pool_size(0), cuda_error);
  CHECK(pool.pool().max_pool_size() == 16 * MiB);
  void* const early = pool.allocate(cpu, MiB);
  pool.pool().set_max_pool_size(0);
  void* const late = pool.allocate(cpu, 128 * MiB);
  CHECK((machine.can_reach(1, late) && !machine.can_reach(2, late)));
  CHECK(pool.pool().attribute(attributes::release_threshold) == 512 * MiB);
  pool.pool().enable_access_from(2);
  CHECK((machine.can_reach(2, early) && machine.can_reach(2, late)));
  for (void* block : {early, late}) pool.free(cpu, block);
  CHECK(pool.drains());
}

TEST_CASE("a default pool is set for one device") {
  checked_machine machine{with_gpus(2)};
  const device_memory_pool far{device_ref{1}};
  const pinned_memory_pool host;
  set_default_pool(far);
  set_default_pool(host, device_ref{1});
  CHECK((default_device_pool(device_ref{1}) == far && default_device_pool() != far));
  CHECK((default_pinned_pool(device_ref{1}) == host && default_pinned_pool() != host));
  CHECK(managed_memory_pool{location::device(device_ref{1})}.attribute(attributes::location_id) == 1);
}

TEST_CASE(
    "the drop-in functions follow the stream's device, wait for peers, and leave the rest to the runtime") {
  simulator::machine_description description = with_gpus(3);
  description.driver_version = 12090;
  checked_machine machine{description};
  machine.set_device(1);
  CUstream far = machine.create_stream();
  machine.set_device(2);
  CUstream unrelated = machine.create_stream();
  machine.set_device(0);
  void* block = nullptr;
  REQUIRE(malloc_async(&block, KiB, far) == cudaSuccess);
  CHECK(default_device_pool(1).owns(block));
  CHECK(free_async(block, far) == cudaSuccess);

  default_device_pool().enable_access_from(1);
  REQUIRE(cupool::malloc(&block, KiB) == cudaSuccess);
  machine.keep_busy(far, 100);
  machine.keep_busy(unrelated, 1000);
  CHECK(cupool::free(block) == cudaSuccess);
  CHECK((!machine.is_busy(far) && machine.is_busy(unrelated)));

  CHECK(!detail::drop_in_free(&block, nullptr));
  CHECK(!detail::drop_in_free(&block, far));
  CHECK(!detail::drop_in_allocate(&block, KiB, kind::managed, nullptr));
}

TEST_CASE("several peers get access at once, or none does, and read-only access covers every kind of block") {
  checked_machine machine{with_gpus(4)};
  const device_memory_pool pool{backed_by(GENERATE(backing::driver_pool, backing::pages))};
  CUstream stream = machine.create_stream();
  std::vector<void*> blocks{pool.allocate_sync(4 * MiB)};
  CHECK_THROWS_SAYING(pool.enable_access_from({1, 9}), std::invalid_argument, "device 9");
  CHECK_THROWS_SAYING(pool.enable_access_from({1, 0}, peer_access::read_only), std::invalid_argument,
                      "on that device");
  CHECK(!pool.is_accessible_from(1));
  pool.enable_access_from(std::array{device_ref{0}, device_ref{1}, device_ref{2}, device_ref{3}});
  pool.enable_access_from(2, peer_access::read_only);
  pool.disable_access_from({device_ref{3}});

  blocks.push_back(pool.allocate_sync(8 * MiB));
  machine.begin_capture(stream);
  graph_group{pool}.join(stream);
  void* const scratch = pool.allocate(stream, 4 * MiB);
  pool.deallocate(stream, scratch, 4 * MiB);
  for (const void* block : {blocks[0], blocks[1], scratch}) {
    CHECK((machine.can_write(1, block) && machine.can_reach(2, block)));
    CHECK((!machine.can_write(2, block) && !machine.can_reach(3, block)));
  }
  CHECK((pool.is_accessible_from(device_ref{2}) && !pool.is_accessible_from(3)));
  machine.destroy_graph(machine.end_capture(stream));
  for (void* block : blocks) pool.deallocate_sync(block, 0);
}

TEST_CASE("memory is made for hardware decompression wherever the driver has it") {
  simulator::machine_description description;
  const bool has_it = description.gpus[0].decompression = GENERATE(false, true);
  description.host_decompression = false;
  checked_machine machine{description};
  for (const variant which : {variant{kind::device, true}, on_pages, variant{kind::pinned, true}}) {
    const subject pool{which};
    void* const block = pool.allocate(cpu, 4 * MiB);
    CHECK(pool.pool().attribute(attributes::hw_decompress_enabled) == has_it);
    CHECK(machine.can_decompress(block) == has_it);
    pool.free(cpu, block);
  }
  CHECK(!pinned_memory_pool{location::host()}.attribute(attributes::hw_decompress_enabled));
}

TEST_CASE("a driver pool that was taken over ends with its owner, but stays the caller's after a failure") {
  checked_machine machine{with_gpus(2)};
  CUmemoryPool native = create_driver_pool();
  machine.set_device(1);
  machine.fail("cuStreamCreate", CUDA_ERROR_UNKNOWN);
  CHECK_THROWS_AS(device_memory_pool::from_native_handle(native), cuda_error);
  CHECK(machine.count().pools == 1);
  CHECK(device_memory_pool::from_native_handle(native).device() == 0);
  CHECK(machine.count().pools == 0);
}

TEST_CASE("plain allocations serve a machine that has no pools of any kind") {
  simulator::machine_description description;
  description.driver_version = 12090;
  simulator::gpu_description& gpu = description.gpus[0];
  gpu.memory_pools = gpu.numa_memory_pools = gpu.host_memory_pools = gpu.concurrent_managed_access = false;
  gpu.registered_memory = GENERATE(false, true);
  checked_machine machine{description};
  const kind memory = GENERATE(kind::device, kind::pinned, kind::managed);
  CHECK_THROWS_SAYING((subject{{memory, true}}), cuda_error, "backing::plain");
  const subject pool{{memory, true, backing::plain}};
  CUstream stream = machine.create_stream();
  void* const block = pool.allocate(stream, MiB);
  machine.write(stream, block, MiB, 1);
  CHECK(machine.is_managed(block) == (memory == kind::managed));
  pool.free(stream, block);
  CHECK(pool.drains());
}

TEST_CASE("plain allocations go to the right node or device") {
  simulator::machine_description description = with_gpus(2);
  description.numa_nodes = "0-2";
  description.gpus[1].numa_node = 1;
  description.refused_nodes = {2};
  checked_machine machine{description};
  const memory_pool_properties plain = backed_by(backing::plain);
  const auto place_of = [&](const auto& pool) {
    return machine.preferred_place(unique_buffer<char>{CU_STREAM_LEGACY, pool, KiB}.data());
  };
  CHECK(place_of(pinned_memory_pool{plain}) == 0);
  CHECK(place_of(pinned_memory_pool{numa_node{1}, plain}) == 1);
  CHECK(place_of(pinned_memory_pool{location::device(1), plain}) == 1);
  CHECK(place_of(managed_memory_pool{location::device(1), plain}) == 1);
  CHECK(pinned_memory_pool{location::host(), plain}.numa_id() == -1);
  CHECK_THROWS_SAYING((pinned_memory_pool{numa_node{2}, plain}), cuda_error, "the kernel refuses");
}

TEST_CASE("a peer reaches plain allocations once it is enabled, and cannot be limited") {
  checked_machine machine{with_gpus(2)};
  const subject pool{on_plain}, second{on_plain};
  void* const block = pool.allocate(cpu, KiB);
  pool.pool().disable_access_from(1);
  CHECK((!pool.pool().is_accessible_from(1) && !machine.can_reach(1, block)));
  pool.pool().enable_access_from(1);
  second.pool().enable_access_from(1);
  CHECK((pool.pool().is_accessible_from(1) && machine.can_write(1, block)));
  CHECK_THROWS_SAYING(pool.pool().disable_access_from(1), std::invalid_argument, "backing::plain");
  CHECK_THROWS_SAYING(pool.pool().enable_access_from(1, peer_access::read_only), std::invalid_argument,
                      "backing::plain");
  pool.free(cpu, block);
}

TEST_CASE("a full device makes a pool exchange its plain allocations") {
  simulator::machine_description description;
  description.gpus[0].memory = 100 * MiB;
  checked_machine machine{description};
  const subject pool{on_plain};
  CUstream stream = machine.create_stream();
  for (const std::size_t bytes : {40 * MiB, 50 * MiB, 100 * MiB})
    pool.free(stream, pool.allocate(stream, bytes));
  CHECK_THROWS_AS(pool.allocate(stream, 101 * MiB), out_of_memory);
}

TEST_CASE("a program that makes a plain pool for each job keeps a bounded amount of their memory") {
  checked_machine machine;
  const auto [bytes, most] = GENERATE(std::pair{KiB, 33U}, std::pair{256 * MiB, 5U});
  for (int job = 0; job < 50; ++job) {
    const subject pool{{kind::pinned, true, backing::plain}};
    pool.free(cpu, pool.allocate(cpu, bytes));
    REQUIRE(machine.count().allocations <= most);
  }
}

TEST_CASE("a drop-in free does not pass on a block whose pool has ended") {
  const simulator::machine machine;
  void* const block = device_memory_pool{}.allocate_sync(KiB);
  CHECK(detail::drop_in_free(block, nullptr) == cudaErrorInvalidValue);
}
