// Steps that the tests of order share.
#pragma once

#include <core/fixture.hpp>
#include <core/settings.hpp>
#include <vector>

namespace cupool::test {

/// Small and large blocks take different paths, so CTest runs these tests with one size of each.
inline const std::size_t size = setting("CUPOOL_TEST_BLOCK_KIB", 256) * KiB;

/// Queues a slow kernel and then a write, which would spoil the data of an early next owner.
inline void write_late(rig& gpu, CUstream stream, void* pointer, std::size_t bytes = size) {
  gpu.busy(stream);
  gpu.write(stream, pointer, bytes, 0xee);
}

/// Allocates as much as could be confused with earlier memory, writes it at once, and reads it after all
/// work.
inline void check_new_owner(rig& gpu, const subject& pool, CUstream stream, std::size_t bytes = size) {
  CUstream worker = stream != nullptr ? stream : gpu.stream();
  std::vector<void*> blocks(9);
  for (void*& block : blocks) gpu.write(worker, block = pool.allocate(stream, bytes), bytes, 7);
  CHECK(gpu.faults() == nothing);
  for (void* block : blocks) {
    gpu.expect(worker, block, bytes, 7);
    pool.free(worker, block);
  }
  CHECK(pool.drains());
}

/// Runs the rest of the test case with a stream that fences its frees, and with one that does not.
inline CUstream new_or_busy_stream(rig& gpu, const subject& pool) {
  CUstream stream = gpu.stream();
  if (GENERATE(false, true)) pool.earn_allowance(stream);
  return stream;
}

/// Ends a capture, which must be intact, and keeps only an executable of it.
inline rig::graph finish(rig& gpu, CUstream stream) {
  const rig::graph definition = gpu.end_capture(stream);
  REQUIRE(definition.handle != nullptr);
  const rig::graph executable = gpu.instantiate(definition);
  gpu.destroy(definition);
  return executable;
}

}  // namespace cupool::test
