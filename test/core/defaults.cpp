// Handles, default pools, the runtime's functions and the counts, from one thread and from many.
#include <atomic>
#include <core/steps.hpp>
#include <cupool/runtime.hpp>
#include <optional>
#include <thread>

using namespace cupool;
using namespace cupool::test;

namespace {

template <class Call>
void on_threads(rig& gpu, int count, Call call) {
  std::vector<std::thread> threads;
  threads.reserve(count);
  for (int i = 0; i < count; ++i) threads.emplace_back([&, i] { gpu.adopt_thread(), call(i); });
  for (std::thread& thread : threads) thread.join();
}

void meet(std::atomic<int>& arrived, int count) {
  for (++arrived; arrived < count;) std::this_thread::yield();
}

/// Puts a default pool back, for the tests that follow in this process.
template <class Pool>
struct restored {
  Pool before;
  ~restored() { set_default_pool(before); }
};

std::weak_ptr<const void> life_of(const memory_pool_base& pool) {
  return detail::pool_access{pool}.lifetime();
}

}  // namespace

TEST_CASE("a pool ends with its last handle, whichever threads have made the copies") {
  checked_rig gpu;
  std::optional<device_memory_pool> pool{std::in_place};
  const std::weak_ptr<const void> life = life_of(*pool);
  const int count = GENERATE(3, 70);  // The second is more than have seats of their own.
  std::vector<std::optional<device_memory_resource>> copies(count);
  std::atomic<int> copied{0}, copied_again{0};
  on_threads(gpu, count, [&](int i) {
    for (int round = 0; round < 100; ++round) copies[i] = *pool;
    meet(copied, count);
    const device_memory_resource neighbours = *copies[(i + 1) % count];
    meet(copied_again, count);
    copies[i] = neighbours;
  });
  pool.reset();
  for (std::optional<device_memory_resource>& copy : copies) {
    REQUIRE(!life.expired());
    copy.reset();
  }
  finish_ending_pools();
  CHECK(life.expired());
}

TEST_CASE("threads that make synchronous calls in turn pass their memory on, and free each other's blocks") {
  checked_rig gpu;
  const subject pool = cached_pool_on(GENERATE(backing::driver_pool, backing::pages, backing::plain));
  constexpr int count = 8;
  const std::size_t bytes = GENERATE(MiB, 32 * MiB);
  std::atomic<int> turn{0};
  void* passed = nullptr;
  on_threads(gpu, count, [&](int i) {
    while (turn != i) std::this_thread::yield();
    std::vector<void*> blocks(256 * MiB / bytes);
    for (void*& block : blocks) block = pool.allocate(cpu, bytes - i * 512);
    pool.free(cpu, std::exchange(passed, pool.allocate(cpu, KiB)));
    for (void* block : blocks) pool.free(cpu, block);
    meet(turn, count);
  });
  pool.free(cpu, passed);
  CHECK(pool.statistics().peak_reserved_bytes <= 410 * MiB);
  CHECK(pool.drains());
}

TEST_CASE("a new default pool serves new resources, and earlier ones and references keep theirs") {
  checked_rig gpu;
  const restored<device_memory_pool> device{default_device_pool()};
  const restored<pinned_memory_pool> pinned{default_pinned_pool()};
  const device_memory_pool& reference = default_device_pool();
  const device_memory_resource earlier;
  std::optional<device_memory_pool> chosen{capped_at(MiB)};
  const std::weak_ptr<const void> life = life_of(*chosen);
  set_default_pool(*chosen);
  CHECK(device_memory_resource{}.pool() == *chosen);
  CHECK_THROWS_AS((unique_buffer<char>{gpu.stream(), 2 * MiB}), out_of_memory);
  CHECK((earlier.pool() == device.before && reference == device.before));

  const pinned_memory_pool host;
  set_default_pool(host);
  CHECK(pinned_memory_resource{}.pool() == host);
  CHECK_THROWS_SAYING(set_default_pool(host, 77), std::invalid_argument, "device 77");
  if (managed_memory_pool::is_supported()) {
    const restored<managed_memory_pool> managed{default_managed_pool()};
    const managed_memory_pool other;
    set_default_pool(other);
    CHECK(managed_memory_resource{}.pool() == other);
  }

  chosen.reset();
  CHECK(!life.expired());
  set_default_pool(device.before);
  finish_ending_pools();
  CHECK(life.expired());
  CHECK(&default_device_pool() == &reference);
}

TEST_CASE("the default pool can be replaced while other threads allocate from it") {
  checked_rig gpu;
  const restored<device_memory_pool> device{default_device_pool()};
  const recorded_invalid_frees invalid;
  std::atomic<bool> done{false};
  std::atomic<int> strays{0};
  on_threads(gpu, 4, [&](int i) {
    CUstream stream = gpu.stream();
    for (int left = i == 0 ? 20 : 0; left > 0; done = --left == 0) set_default_pool(device_memory_pool{});
    for (int left = 5000; !done && left > 0; --left) {
      const device_memory_resource resource;
      const unique_buffer<char> buffer{stream, resource, KiB}, other{stream, KiB};
      strays += resource.pool().owns(buffer.data()) ? 0 : 1;
    }
  });
  CHECK(strays == 0);
  CHECK(recorded_invalid_frees::pointers.empty());
}

TEST_CASE("a pool owns exactly the bytes of its live blocks") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which}, other{which};
  CUstream stream = gpu.stream();
  const std::size_t bytes = GENERATE(KiB, 3 * MiB);
  auto* const block = static_cast<char*>(pool.allocate(stream, bytes));
  CHECK((pool.pool().owns(block) && pool.pool().owns(block + bytes - 1)));
  for (const void* outside : std::initializer_list<const void*>{nullptr, &bytes, block - 1, block + bytes})
    CHECK(!pool.pool().owns(outside));
  CHECK(!other.pool().owns(block));
  pool.free(stream, block);
  CHECK(!pool.pool().owns(block));
}

TEST_CASE("the live peak of one thread is exact on any number of streams, and can be reset") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  const std::vector<CUstream> streams{gpu.stream(), gpu.stream(), cpu};
  for (int round = 0; round < 100; ++round) {
    for (CUstream stream : streams) pool.free(stream, pool.allocate(stream, 4 * KiB));
  }
  CHECK(pool.statistics().peak_live_bytes == 4 * KiB);
  void* const first = pool.allocate(streams[0], 4 * KiB);
  void* const second = pool.allocate(streams[1], 4 * KiB);
  pool.free(cpu, pool.allocate(cpu, 1));
  pool.free(streams[0], second);
  CHECK(pool.statistics().peak_live_bytes == 8 * KiB + 256);
  pool.pool().set_attribute(attributes::used_mem_high, 0);
  CHECK(pool.statistics().peak_live_bytes == 4 * KiB);
  pool.free(cpu, pool.allocate(cpu, KiB));
  pool.free(streams[0], first);
  CHECK(pool.statistics().peak_live_bytes == 5 * KiB);
}

TEST_CASE("the live peak adds up what threads hold at once, and not what they hold in turn") {
  checked_rig gpu;
  const subject pool{{kind::device, true}};
  const int count = GENERATE(4, 70);
  std::atomic<int> turn{0}, holding{0}, freed{0};
  std::size_t in_turn = 0;
  on_threads(gpu, count, [&](int i) {
    while (turn != i) std::this_thread::yield();
    pool.free(cpu, pool.allocate(cpu, KiB));
    if (i == count - 1) in_turn = pool.statistics().peak_live_bytes;
    meet(turn, count);
    void* const block = pool.allocate(cpu, KiB);
    meet(holding, count);
    while (freed != i) std::this_thread::yield();
    pool.free(cpu, block);
    ++freed;
  });
  CHECK(in_turn == KiB);
  CHECK(pool.statistics().peak_live_bytes == count * KiB);
}

TEST_CASE("the drop-in frees wait for the work on their blocks, as the runtime's do") {
  checked_rig gpu;
  using allocator = cudaError_t (*)(void**, std::size_t);
  const allocator managed = [](void** pointer, std::size_t bytes) { return malloc_managed(pointer, bytes); };
  const int which = GENERATE(0, 1, 2);
  const allocator allocate = which == 0   ? allocator{cupool::malloc}
                             : which == 1 ? allocator{malloc_host}
                                          : managed;
  CUstream earlier = gpu.stream(), later = gpu.stream();
  void *first = nullptr, *second = nullptr;
  REQUIRE(allocate(&first, size) == cudaSuccess);
  CHECK(gpu.is_managed(first) == (which == 2));
  write_late(gpu, earlier, first);
  CHECK((which == 1 ? free_host(first) : cupool::free(first)) == cudaSuccess);
  CHECK(!gpu.is_busy(earlier));
  REQUIRE(allocate(&second, size) == cudaSuccess);
  gpu.write(later, second, size, 7);
  gpu.expect(later, second, size, 7);
  CHECK(cupool::free(second) == cudaSuccess);
}

TEST_CASE("the drop-in functions for streams keep stream order, and do not wait") {
  checked_rig gpu;
  const subject pool{detail::sliced_resource{device_memory_resource{}}};
  CUstream stream = new_or_busy_stream(gpu, pool), other = gpu.stream();
  float* block = nullptr;
  REQUIRE(malloc_async(&block, size, stream) == cudaSuccess);
  CHECK(pool.pool().owns(block));
  gpu.block(stream);
  gpu.write(stream, block, size, 0xee);
  CHECK(free_async(block, stream) == cudaSuccess);
  CHECK(gpu.is_busy(stream));
  check_new_owner(gpu, pool, other);
}

TEST_CASE("a drop-in free finds a block of any pool, and refuses what only lies in a pool's memory") {
  checked_rig gpu;
  const restored<device_memory_pool> device{default_device_pool()};
  const subject pool = cached_device_pool();
  CUstream stream = gpu.stream();
  char *first = nullptr, *second = nullptr;
  set_default_pool(device_memory_pool{capped_at(4 * MiB)});
  REQUIRE(cupool::malloc(&first, KiB) == cudaSuccess);
  REQUIRE(cupool::malloc(&second, KiB) == cudaSuccess);
  char* unchanged = first;
  CHECK(cupool::malloc(&unchanged, 8 * MiB) == cudaErrorMemoryAllocation);
  CHECK(unchanged == first);
  CHECK(cupool::malloc(nullptr, KiB) == cudaErrorInvalidValue);
  CHECK((cupool::malloc(&unchanged, 0) == cudaSuccess && unchanged == nullptr));
  set_default_pool(device.before);

  CHECK(cupool::free(first + 1) == cudaErrorInvalidValue);
  CHECK(cupool::free(first) == cudaSuccess);
  CHECK(cupool::free(first) == cudaErrorInvalidValue);
  CHECK(free_async(first, stream) == cudaErrorInvalidValue);
  gpu.write(stream, second, KiB, 1);
  CHECK(free_async(second, stream) == cudaSuccess);
  CHECK(cupool::free(pool.allocate(stream, KiB)) == cudaSuccess);
  CHECK(pool.drains());
  static_cast<void>(cudaGetLastError());  // It shows the refusals.
}

TEST_CASE("a pool allocates by itself, and says how it was made") {
  checked_rig gpu;
  static_assert(detail::is_resource_with<device_memory_pool, cuda::mr::device_accessible>);
  static_assert(detail::is_resource_with<pinned_memory_pool, cuda::mr::host_accessible>);
  static_assert(!cuda::has_property<device_memory_pool, cuda::mr::host_accessible>);
  CUstream stream = gpu.stream();
  memory_pool_properties properties = capped_at(64 * MiB);
  properties.allocation_handle_type = cudaMemHandleTypePosixFileDescriptor;
  const device_memory_pool device{properties};
  void* const block = device.allocate(stream, size);
  write_late(gpu, stream, block);
  device.deallocate(stream, block, size);
  check_new_owner(gpu, subject{detail::sliced_resource{device_memory_resource{device}}}, gpu.stream());
  CHECK(device.attribute(attributes::allocation_type) == cudaMemAllocationTypePinned);
  CHECK(device.attribute(attributes::export_handle_types) == cudaMemHandleTypePosixFileDescriptor);
  CHECK(device.attribute(attributes::location_type) == cudaMemLocationTypeDevice);
  CHECK(device.attribute(attributes::location_id) == 0);
  CHECK(device.attribute(attributes::max_pool_size) == 64 * MiB);
  CHECK(device.attribute(attributes::hw_decompress_enabled) == detail::has_decompression(0));

  const pinned_memory_pool anywhere{location::host()};
  CHECK(anywhere.numa_id() == -1);
  CHECK(anywhere.attribute(attributes::location_type) == cudaMemLocationTypeHost);
  void* const host = anywhere.allocate_sync(KiB);
  gpu.write(cpu, host, KiB, 3);
  gpu.expect(stream, host, KiB, 3);
  anywhere.deallocate(stream, host, KiB);
  CHECK_THROWS_SAYING((pinned_memory_pool{location::host(), properties}), std::invalid_argument,
                      "no NUMA node");
  CHECK_THROWS_SAYING(anywhere.enable_access_from(0, peer_access::read_only), std::invalid_argument,
                      "only for device memory");
}

TEST_CASE("a pool that takes over one of the driver's caches over it, within its threshold") {
  checked_rig gpu;
  const scoped_setting cache{"CUPOOL_CACHE", "1"};
  CHECK_THROWS_AS(device_memory_pool::from_native_handle(nullptr), std::invalid_argument);
  CUmemoryPool native = create_driver_pool();
  const device_memory_pool pool = device_memory_pool::from_native_handle(native);
  CHECK((pool.get() == native && pool.device() == 0));
  CHECK(pool.attribute(attributes::release_threshold) == 0);
  CHECK(!pool.attribute(attributes::reuse_allow_internal_dependencies));
  pool.set_attribute(attributes::release_threshold, SIZE_MAX);
  for (int i = 0; i < 100; ++i) pool.deallocate_sync(pool.allocate_sync(KiB), KiB);
  CHECK(pool.statistics().driver_calls == 1);
}
