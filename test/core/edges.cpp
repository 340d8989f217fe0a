// Graph edges that fire while their kernel still runs.
#include <core/steps.hpp>
#include <src/base/surroundings.hpp>

using namespace cupool;
using namespace cupool::test;

namespace {

/// A segment to itself, so that the next block of this size is the same one if it may be.
constexpr std::size_t large = 2 * MiB;

#define EVERY_EARLY_EDGE() GENERATE(rig::early_edge::programmatic, rig::early_edge::launch_completion)

/// A capture that has forked, with a block that the trunk has filled.
struct forked_capture : checked_rig {
  const subject pool{{kind::device, GENERATE(true, false)}};
  CUstream trunk = stream();
  CUstream branch = stream();
  void* block = nullptr;
  std::vector<void*> taken;

  forked_capture() {
    if (detail::under_compute_sanitizer()) SKIP("compute-sanitizer refuses such edges");
    begin_capture(trunk);
    block = pool.allocate(trunk, large);
    write(trunk, block, large, 1);
    wait(branch, trunk);
  }

  /// Overwrites the trunk's next block.
  bool gets_it_back() {
    write(trunk, taken.emplace_back(pool.allocate(trunk, large)), large, 2);
    return taken.back() == block;
  }

  void run() {
    wait(trunk, branch);
    for (void* other : taken) pool.free(trunk, other);
    const graph executable = finish(*this, trunk);
    launch(executable, trunk);
    destroy(executable);
    CHECK(eventually([&] { return pool.drains(); }));
  }
};

}  // namespace

TEST_CASE("a capture does not take the start of a block's last reader for its end, at any depth") {
  forked_capture gpu;
  gpu.expect_late(gpu.branch, gpu.block, 1, gpu.trunk, EVERY_EARLY_EDGE());
  const int way = GENERATE(0, 1, 2);
  if (way == 1) gpu.pool.record_stream(gpu.block, gpu.branch);
  if (way == 2) gpu.pool.record_use(gpu.block, gpu.branch);
  gpu.pool.free(way == 0 ? gpu.branch : gpu.trunk, gpu.block);
  for (int depth = 0; depth < 3; ++depth) CHECK(!gpu.gets_it_back());
  gpu.wait(gpu.trunk, gpu.branch);
  CHECK(gpu.gets_it_back());
  gpu.run();
}

TEST_CASE("the start of a kernel shows that the kernel before it has ended") {
  forked_capture gpu;
  void* const other = gpu.pool.allocate(gpu.branch, 256);
  gpu.write(gpu.branch, other, 256, 3);
  gpu.expect(gpu.branch, gpu.block, large, 1);
  gpu.pool.free(gpu.branch, gpu.block);
  gpu.expect_late(gpu.branch, other, 3, gpu.trunk, EVERY_EARLY_EDGE());
  gpu.pool.free(gpu.branch, other);
  CHECK(gpu.gets_it_back());
  gpu.run();
}

TEST_CASE("a stream whose own dependencies were weakened does not get its block back early") {
  forked_capture gpu;
  gpu.expect_late(gpu.trunk, gpu.block, 1, gpu.branch, rig::early_edge::launch_completion);
  const bool freed_first = GENERATE(true, false);
  gpu.empty_kernel(gpu.branch);
  if (freed_first) gpu.pool.free(gpu.trunk, gpu.block);
  gpu.weaken_dependencies(gpu.trunk);
  if (!freed_first) gpu.pool.free(gpu.trunk, gpu.block);
  if (GENERATE(false, true)) gpu.empty_kernel(gpu.trunk);
  for (int depth = 0; depth < 2; ++depth) CHECK(!gpu.gets_it_back());
  gpu.run();
}

TEST_CASE("a chain of programmatically serialised kernels goes on reusing its stream's memory") {
  forked_capture gpu;
  gpu.expect_late(gpu.trunk, gpu.block, 1, gpu.branch, rig::early_edge::programmatic);
  gpu.empty_kernel(gpu.branch);
  gpu.pool.free(gpu.trunk, gpu.block);
  // These never synchronise, so on the GPU this shows that they do not end before the reader does.
  for (int links = GENERATE(1, 3); links > 0; --links) gpu.empty_kernel(gpu.trunk, true);
  CHECK(gpu.gets_it_back());
  gpu.run();
}
