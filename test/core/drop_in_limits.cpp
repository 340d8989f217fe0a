// The drop-in functions under limits, beside other GPUs, and across a reset.
#include <core/settings.hpp>
#include <core/simulated.hpp>
#include <cupool/runtime.hpp>

using namespace cupool;
using namespace cupool::test;

TEST_CASE("the drop-in functions share the default pool's limit, and its handler") {
  const scoped_setting limit{"CUPOOL_MAX_POOL_SIZE", "256MiB"};
  const scoped_setting backing{"CUPOOL_BACKING", GENERATE("driver_pool", "pages", "plain")};
  checked_machine machine;
  CUstream stream = machine.create_stream();
  const device_memory_pool& pool = default_device_pool();
  void *first = nullptr, *second = nullptr;
  for (int round = 0; round < 2; ++round) {
    REQUIRE(malloc_async(&first, 200 * MiB, stream) == cudaSuccess);
    CHECK(cupool::malloc(&second, 100 * MiB) == cudaErrorMemoryAllocation);
    CHECK(free_async(first, stream) == cudaSuccess);
    machine.synchronize(stream);
    REQUIRE(cupool::malloc(&first, 200 * MiB) == cudaSuccess);
    CHECK(pool.statistics().reserved_bytes <= 288 * MiB);
    CHECK(malloc_async(&second, 100 * MiB, stream) == cudaErrorMemoryAllocation);
    CHECK(cupool::free(first) == cudaSuccess);
  }
  REQUIRE(cupool::malloc(&first, 256 * MiB) == cudaSuccess);
  pool.set_out_of_memory_handler([&](const out_of_memory& error) {
    return error.live_bytes() == 256 * MiB && cupool::free(first) == cudaSuccess;
  });
  REQUIRE(cupool::malloc(&second, MiB) == cudaSuccess);
  CHECK(cupool::free(second) == cudaSuccess);
  CHECK(cupool::malloc(&second, SIZE_MAX) == cudaErrorMemoryAllocation);
}

TEST_CASE("what the drop-in functions keep is bounded by the peak, the threshold and the GPU's size") {
  const bool has_threshold = GENERATE(false, true);
  const scoped_setting threshold{"CUPOOL_RELEASE_THRESHOLD", has_threshold ? "8MiB" : "max"};
  checked_machine machine;
  for (std::size_t bytes = MiB; bytes < 8192 * MiB; bytes += bytes / 3) {
    void* block = nullptr;
    REQUIRE(cupool::malloc(&block, bytes) == cudaSuccess);
    CHECK(cupool::free(block) == cudaSuccess);
    CHECK(default_device_pool().statistics().reserved_bytes <=
          (has_threshold ? 8 * MiB : std::min(bytes + 65 * MiB, 2560 * MiB)));
  }
}

TEST_CASE("a drop-in block that another GPU may reach unknown to cupool goes back to the driver") {
  checked_machine machine{with_gpus(2)};
  machine.set_device(1);
  machine.set_device(0);
  void* block = nullptr;
  REQUIRE(cupool::malloc(&block, MiB) == cudaSuccess);
  CHECK(cupool::free(block) == cudaSuccess);
  CHECK(default_device_pool().statistics().reserved_bytes == 0);

  default_device_pool().enable_access_from(1);
  REQUIRE(cupool::malloc(&block, MiB) == cudaSuccess);
  CHECK(machine.can_reach(1, block));
  CHECK(cupool::free(block) == cudaSuccess);
  CHECK(default_device_pool().statistics().reserved_bytes == MiB);
}

TEST_CASE("a reset ends the drop-in functions' blocks, and those that an ended plain pool has left") {
  const scoped_setting limit{"CUPOOL_MAX_POOL_SIZE", "8MiB"};
  checked_machine machine;
  void *live = nullptr, *idle = nullptr;
  REQUIRE((cupool::malloc(&live, 4 * MiB) == cudaSuccess && cupool::malloc(&idle, 4 * MiB) == cudaSuccess));
  CHECK(cupool::free(idle) == cudaSuccess);
  void* const abandoned = subject{on_plain}.allocate(nullptr, 4 * MiB);
  CHECK(detail::drop_in_free(abandoned, nullptr) == cudaErrorInvalidValue);

  machine.reset_device(0);
  machine.set_device(0);
  for (void* gone : {live, idle, abandoned}) CHECK(!detail::drop_in_free(gone, nullptr));
  REQUIRE(cupool::malloc(&live, 8 * MiB) == cudaSuccess);
  CHECK(cupool::free(live) == cudaSuccess);
}
