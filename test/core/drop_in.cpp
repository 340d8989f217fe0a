// The dedicated blocks behind `cupool::malloc` and its relatives.
#include <core/steps.hpp>
#include <cupool/runtime.hpp>
#include <src/base/surroundings.hpp>
#include <thread>

using namespace cupool;
using namespace cupool::test;

namespace {

void* malloc_or_fail(std::size_t bytes) {
  void* block = nullptr;
  REQUIRE(cupool::malloc(&block, bytes) == cudaSuccess);
  return block;
}

}  // namespace

TEST_CASE("the default pool counts, shows, reuses and trims the drop-in functions' blocks") {
  checked_rig gpu;
  const device_memory_pool& pool = default_device_pool();
  const subject same{detail::sliced_resource{device_memory_resource{}}};
  if (!same.caches()) SKIP("the cache is switched off");
  pool.trim_to(0);
  const pool_statistics before = pool.statistics();
  char* const block = static_cast<char*>(malloc_or_fail(3 * MiB + 256));
  CHECK((pool.owns(block + 3 * MiB) && !pool.owns(block + 3 * MiB + 256)));
  CHECK(pool.statistics().live_bytes == before.live_bytes + 3 * MiB + 256);
  CHECK(pool.attribute(attributes::reserved_mem_current) == pool.statistics().reserved_bytes);
  CHECK(same.inconsistency() == nothing);

  CHECK(cupool::free(block + 256) == cudaErrorInvalidValue);
  CHECK(cupool::free(block) == cudaSuccess);
  CHECK(cupool::free(block) == cudaErrorInvalidValue);
  CHECK(malloc_or_fail(3 * MiB) == block);
  CHECK(cupool::free(block) == cudaSuccess);
  CHECK(pool.statistics().driver_calls == before.driver_calls + 1);
  pool.trim_to(0);
  CHECK(pool.statistics().reserved_bytes == before.reserved_bytes);
  cudaGetLastError();
}

TEST_CASE("a drop-in free waits for every stream, and leaves another thread's capture intact") {
  checked_rig gpu;
  if (detail::under_compute_sanitizer()) SKIP("compute-sanitizer takes only a synchronise for a wait");
  CUstream doomed = gpu.stream(), user = gpu.stream(), capturing = gpu.stream();
  const bool is_async = GENERATE(true, false);
  const auto allocate = [&] {
    void* made = nullptr;
    REQUIRE((is_async ? malloc_async(&made, size, user) : cupool::malloc(&made, size)) == cudaSuccess);
    return made;
  };
  void* const block = allocate();
  gpu.wait(doomed, user);
  write_late(gpu, doomed, block);
  gpu.destroy(doomed);
  gpu.begin_capture(capturing, GENERATE(true, false));
  cudaError_t status = cudaErrorUnknown;
  std::thread{[&] { gpu.adopt_thread(), status = cupool::free(block); }}.join();
  CHECK(status == cudaSuccess);
  gpu.destroy(finish(gpu, capturing));

  void* const next = allocate();
  gpu.write(user, next, size, 7);
  CHECK(gpu.faults() == nothing);
  gpu.expect(user, next, size, 7);
  CHECK(cupool::free(next) == cudaSuccess);
}

TEST_CASE("a block of cupool::malloc can be freed on a stream") {
  checked_rig gpu;
  CUstream stream = gpu.stream();
  const std::size_t before = default_device_pool().statistics().live_bytes;
  void* const block = malloc_or_fail(size);
  write_late(gpu, stream, block);
  CHECK(free_async(block, stream) == cudaSuccess);
  CHECK(default_device_pool().statistics().live_bytes == before);
  void* const next = malloc_or_fail(size);
  CUstream other = gpu.stream();
  gpu.write(other, next, size, 7);
  CHECK(gpu.faults() == nothing);
  gpu.expect(other, next, size, 7);
  CHECK(cupool::free(next) == cudaSuccess);
}
