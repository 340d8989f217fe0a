// Frees on another stream that share a fence: each block still waits for that stream.
#include <core/steps.hpp>

using namespace cupool;
using namespace cupool::test;

namespace {

/// Small enough for a batch to hold many.
constexpr std::size_t batched_size = 16 * KiB;

/// Allocates on `owner`, and makes `user` follow.
void* allocate_for(rig& gpu, const subject& pool, CUstream owner, CUstream user) {
  void* const block = pool.allocate(owner, batched_size);
  if (owner != nullptr) gpu.wait(user, owner);
  return block;
}

/// The next owner takes all that the pool has, and so any block that was not held.
void check_all_new_owners(rig& gpu, const subject& pool, CUstream stream) {
  CUstream worker = stream != nullptr ? stream : gpu.stream();
  std::vector<void*> blocks(pool.statistics().cached_bytes / batched_size + 1);
  for (void*& block : blocks) gpu.write(worker, block = pool.allocate(stream, batched_size), batched_size, 7);
  CHECK(gpu.faults() == nothing);
  for (void* block : blocks) {
    gpu.expect(worker, block, batched_size, 7);
    pool.free(worker, block);
  }
}

}  // namespace

TEST_CASE("the blocks of a batch wait for the freeing stream, even if it is then destroyed") {
  checked_rig gpu;
  const subject pool = cached_pool_on(GENERATE(backing::driver_pool, backing::pages, backing::plain));
  CUstream owner = GENERATE(true, false) ? gpu.stream() : nullptr;
  CUstream user = GENERATE(true, false) ? gpu.stream() : CU_STREAM_PER_THREAD;
  pool.earn_batches(owner, user);
  gpu.synchronize(user);
  gpu.busy(user, 200);
  for (int left = GENERATE(3, 70); left > 0; --left) {
    void* const block = allocate_for(gpu, pool, owner, user);
    gpu.write(user, block, batched_size, 0xee);
    pool.free(user, block);
  }
  if (user != CU_STREAM_PER_THREAD) gpu.destroy(user);
  check_all_new_owners(gpu, pool, owner);
  CHECK(pool.drains());
}

TEST_CASE("a block with a recorded stream waits for that too, on a stream that frees in batches") {
  checked_rig gpu;
  const subject pool = cached_device_pool();
  CUstream owner = gpu.stream();
  CUstream user = gpu.stream();
  CUstream recorded = gpu.stream();
  pool.earn_batches(owner, user);
  void* const block = allocate_for(gpu, pool, owner, recorded);
  pool.record_stream(block, recorded);
  write_late(gpu, recorded, block, batched_size);
  pool.free(user, block);
  pool.earn_batches(owner, user);
  gpu.synchronize(user);
  check_all_new_owners(gpu, pool, owner);
  CHECK(pool.drains());
}
