// The interface and arguments of the resources: one suite for all three, with the cache on and off.
#include <catch2/catch_template_test_macros.hpp>
#include <core/fixture.hpp>
#include <thread>
#include <vector>

using namespace cupool;
using namespace cupool::test;

namespace {

#if CUPOOL_CCCL_AT_LEAST(3, 1)
using erased_ref = cuda::mr::resource_ref<cuda::mr::device_accessible>;
void* allocate_through(erased_ref ref, CUstream stream) { return ref.allocate(stream, 100, 256); }
void free_through(erased_ref ref, CUstream stream, void* pointer) {
  ref.deallocate(stream, pointer, 100, 256);
}
#else
using erased_ref = cuda::mr::async_resource_ref<cuda::mr::device_accessible>;
void* allocate_through(erased_ref ref, CUstream stream) { return ref.allocate_async(100, 256, stream); }
void free_through(erased_ref ref, CUstream stream, void* pointer) {
  ref.deallocate_async(pointer, 100, 256, stream);
}
#endif

template <class Resource, class = void>
constexpr bool takes_zero_for_a_stream = false;
template <class Resource>
constexpr bool
    takes_zero_for_a_stream<Resource, std::void_t<decltype(std::declval<Resource>().allocate(0, 8))>> = true;

static_assert(!takes_zero_for_a_stream<device_memory_resource>);
static_assert(!std::is_constructible_v<device_memory_resource, int>);
static_assert(!std::is_constructible_v<pinned_memory_resource, std::nullptr_t>);
static_assert(!std::is_constructible_v<pinned_memory_resource, device_memory_pool>);
static_assert(!detail::is_resource_with<device_memory_resource, cuda::mr::host_accessible>);
static_assert(std::is_base_of_v<memory_pool_base, managed_memory_pool>);
static_assert(std::is_aggregate_v<memory_pool_properties>);

}  // namespace

TEMPLATE_TEST_CASE("both generations of method names and the erased reference reach one pool", "",
                   device_memory_resource, pinned_memory_resource, managed_memory_resource) {
  using pool_type = std::decay_t<decltype(std::declval<TestType>().pool())>;
  checked_rig gpu;
  if (std::is_same_v<pool_type, managed_memory_pool>) if_supported({kind::managed, true});
  memory_pool_properties properties;
  properties.cache = GENERATE(true, false);
  TestType r{pool_type{properties}};
  CUstream stream = gpu.stream();

  const std::vector<void*> p{
      r.allocate(stream, 100), r.allocate_async(100, stream), r.allocate_async(100, 512, stream),
      r.allocate_sync(100),    r.allocate(100, 512),          allocate_through(r, stream)};
  for (std::size_t i = 0; i < p.size(); ++i) gpu.write(stream, p[i], 100, static_cast<std::uint8_t>(i));
  for (std::size_t i = 0; i < p.size(); ++i) gpu.expect(stream, p[i], 100, static_cast<std::uint8_t>(i));
  CHECK(r.pool().statistics().allocations == 6);
  CHECK(r.pool().statistics().live_bytes == 6 * 256);

  r.deallocate_async(p[0], 100, stream);
  r.deallocate(stream, p[1], 100);
  free_through(r, stream, p[2]);
  r.deallocate_async(p[5], 100, 256, stream);
  gpu.synchronize(stream);
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  r.deallocate(p[3], 100, 256);
#pragma GCC diagnostic pop
  r.deallocate_sync(p[4], 100, 512);
  CHECK(r.pool().statistics().live_bytes == 0);

  CHECK(r == TestType{r.pool()});
  CHECK(r != TestType{});
  CHECK(TestType{} == TestType{});
  CHECK(r != TestType{r.pool().get()});
}

TEST_CASE("live blocks of many sizes keep their data") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream stream = gpu.stream();
  std::vector<std::pair<void*, std::size_t>> blocks;
  for (std::size_t bytes = 1; bytes < 8 * MiB; bytes = bytes * 2 + 1) {
    void* const scratch = pool.allocate(stream, bytes + 300);
    gpu.write(stream, blocks.emplace_back(pool.allocate(stream, bytes), bytes).first, bytes, bytes % 251);
    gpu.write(stream, scratch, bytes + 300, 255);
    pool.free(stream, scratch);
  }
  CHECK(pool.inconsistency() == nothing);
  for (const auto& [pointer, bytes] : blocks) {
    gpu.expect(stream, pointer, bytes, bytes % 251);
    pool.free(stream, pointer);
  }
  CHECK(pool.drains());
}

TEST_CASE("synchronous memory is usable at once by the CPU and on any stream") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream earlier = gpu.stream();
  CUstream stream = gpu.stream();
  void* const used = pool.allocate(earlier, 4 * KiB);
  gpu.busy(earlier);
  gpu.write(earlier, used, 4 * KiB, 1);
  pool.free(earlier, used);

  void* const p = pool.allocate(cpu, 4 * KiB);
  gpu.write(which.memory == kind::device ? stream : cpu, p, 4 * KiB, 2);
  gpu.wait(stream, earlier);
  gpu.expect(stream, p, 4 * KiB, 2);
  pool.free(stream, p);
  CHECK(pool.drains());
}

TEST_CASE("alignments up to 2 MiB are honoured, cold and warm, without a leak") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream stream = GENERATE(true, false) ? gpu.stream() : nullptr;
  CUstream worker = stream != nullptr ? stream : gpu.stream();
  void* const offset = pool.allocate(stream, 256);
  for (int pass = 0; pass < 2; ++pass) {
    for (std::size_t alignment = 1; alignment <= 2 * MiB; alignment *= 2) {
      void* const p = pool.allocate(stream, 1000, alignment);
      CHECK(reinterpret_cast<std::uintptr_t>(p) % std::max<std::size_t>(alignment, 256) == 0);
      gpu.write(worker, p, 1000, 1);
      pool.free(worker, p);
    }
  }
  CHECK(pool.inconsistency() == nothing);
  pool.free(worker, offset);
  CHECK(pool.drains());
}

TEST_CASE("bad alignments and impossible sizes are refused, and zero bytes give null") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream stream = GENERATE(true, false) ? gpu.stream() : nullptr;
  CHECK_THROWS_SAYING(pool.allocate(stream, 8, 0), std::invalid_argument, "alignment 0");
  CHECK_THROWS_SAYING(pool.allocate(stream, 8, 3), std::invalid_argument, "alignment 3");
  CHECK_THROWS_AS(pool.allocate(stream, SIZE_MAX), out_of_memory);
  CHECK_THROWS_AS(pool.allocate(stream, SIZE_MAX - 300, 512), out_of_memory);
  CHECK_THROWS_AS(pool.allocate(stream, 8, std::size_t{1} << 63), out_of_memory);
  const recorded_invalid_frees invalid;
  CHECK(pool.allocate(stream, 0) == nullptr);
  pool.free(stream, nullptr);
  CHECK(recorded_invalid_frees::pointers.empty());
  CHECK(pool.statistics().driver_calls == 0);
}

TEST_CASE("a second free, a foreign pointer and an interior pointer reach the handler and harm nothing") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  const subject other{which};
  CUstream stream = GENERATE(true, false) ? gpu.stream() : nullptr;
  pool.earn_allowance(stream);
  void* const kept = pool.allocate(stream, 1024);
  void* const interior = static_cast<char*>(kept) + 256;
  void* const foreign = other.allocate(stream, 1024);
  void* const freed = pool.allocate(stream, 1024);
  pool.free(stream, freed);

  const recorded_invalid_frees invalid;
  for (void* pointer : {freed, foreign, interior}) pool.free(stream, pointer);
  pool.free(gpu.stream(), freed);
  CHECK(recorded_invalid_frees::pointers == std::vector{freed, foreign, interior, freed});
  CHECK_THROWS_AS(pool.record_stream(foreign, gpu.stream()), std::invalid_argument);
  CHECK(pool.statistics().live_bytes == 1024);
  CHECK(pool.inconsistency() == nothing);
  pool.free(stream, kept);
  other.free(stream, foreign);
  CHECK(pool.drains());
}

TEST_CASE("a thread that never touched CUDA can allocate and free, and is left without a context") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream stream = GENERATE(true, false) ? gpu.stream() : CU_STREAM_LEGACY;
  void* const used = pool.allocate(stream, 4 * KiB);
  gpu.busy(stream);
  gpu.write(stream, used, 4 * KiB, 1);

  CUstream other = gpu.stream();
  void* synchronous = nullptr;
  CUcontext left = nullptr;
  std::thread{[&] {
    pool.free(stream, used);
    pool.free(stream, pool.allocate(stream, 4 * KiB));
    synchronous = pool.allocate(cpu, 4 * KiB);
    const subject made_here{which};
    made_here.free(cpu, made_here.allocate(cpu, 8));
    detail::driver().context_current(&left);
  }}.join();
  CHECK(left == nullptr);

  gpu.write(other, synchronous, 4 * KiB, 2);
  gpu.wait(other, stream);
  gpu.expect(other, synchronous, 4 * KiB, 2);
  pool.free(other, synchronous);
  CHECK(pool.drains());
}

TEST_CASE("a warm stream's allocations do not reach the driver pool") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream stream = GENERATE(true, false) ? gpu.stream() : nullptr;
  pool.earn_allowance(stream);
  const std::uint64_t before = pool.statistics().driver_calls;
  for (int i = 0; i < 50; ++i) pool.free(stream, pool.allocate(stream, 4 * KiB));
  CHECK(pool.statistics().driver_calls - before == (pool.caches() ? 0 : 100));
}

TEST_CASE("blocks start at multiples of 512, and their sizes count as multiples of 256") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream stream = GENERATE(true, false) ? gpu.stream() : nullptr;
  std::vector<void*> blocks;
  std::size_t live = 0;
  for (std::size_t bytes = 1; bytes < 3 * MiB; bytes += 100 + bytes / 4) {
    pool.free(stream, pool.allocate(stream, bytes + 256));
    CHECK(reinterpret_cast<std::uintptr_t>(blocks.emplace_back(pool.allocate(stream, bytes))) % 512 == 0);
    live += (bytes + 255) / 256 * 256;
  }
  CHECK(pool.statistics().live_bytes == live);
  CHECK(pool.inconsistency() == nothing);
  for (void* block : blocks) pool.free(stream, block);
  CHECK(pool.drains());
}
