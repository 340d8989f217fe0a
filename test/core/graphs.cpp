// Captures: nothing breaks one, and a graph keeps its memory for as long as it can run.
#include <core/steps.hpp>
#include <optional>
#include <thread>

using namespace cupool;
using namespace cupool::test;

namespace {

void* use_scratch(rig& gpu, const subject& pool, CUstream stream, std::uint8_t value) {
  void* const p = pool.allocate(stream, size);
  gpu.write(stream, p, size, value);
  gpu.expect(stream, p, size, value);
  pool.free(stream, p);
  return p;
}

/// Trims, fills many new blocks and replays, then checks that all memory comes back with the graph's end.
void check_replay_harms_nothing(rig& gpu, const subject& pool, rig::graph executable, CUstream stream) {
  pool.trim();
  std::vector<void*> blocks(24);
  for (void*& block : blocks) gpu.write(stream, block = pool.allocate(stream, size), size, 7);
  gpu.launch(executable, stream);
  gpu.launch(executable, stream);
  for (void* block : blocks) {
    gpu.expect(stream, block, size, 7);
    pool.free(stream, block);
  }
  CHECK(gpu.faults() == nothing);
  CHECK(!pool.drains());
  gpu.destroy(executable);
  CHECK(gpu.eventually([&] { return pool.drains(); }));
}

}  // namespace

TEST_CASE("a captured allocation is reused inside its graph and nowhere else") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream stream = GENERATE(true, false) ? gpu.stream() : CU_STREAM_PER_THREAD;
  gpu.begin_capture(stream);
  void* const first = use_scratch(gpu, pool, stream, 1);
  CHECK(use_scratch(gpu, pool, stream, 2) == first);
  const rig::graph executable = finish(gpu, stream);
  CHECK(gpu.is_managed(first) == (which.memory == kind::managed));
  check_replay_harms_nothing(gpu, pool, executable, stream);
}

TEST_CASE("a graph can be cloned and instantiated twice, and its last copy keeps the memory") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream stream = gpu.stream();
  gpu.begin_capture(stream);
  use_scratch(gpu, pool, stream, 1);
  const rig::graph original = gpu.end_capture(stream);
  REQUIRE(original.handle != nullptr);
  const rig::graph copy = gpu.clone(original);
  for (const rig::graph executable : {gpu.instantiate(original), gpu.instantiate(original)}) {
    gpu.launch(executable, stream);
    gpu.destroy(executable);
  }
  gpu.destroy(original);
  const rig::graph last = gpu.instantiate(copy);
  gpu.destroy(copy);
  check_replay_harms_nothing(gpu, pool, last, stream);
}

TEST_CASE("an updated executable keeps the memory of the capture that it was updated from") {
  checked_rig gpu;
  const subject pool{{kind::device, true}};
  CUstream stream = gpu.stream();
  gpu.begin_capture(stream);
  use_scratch(gpu, pool, stream, 1);
  rig::graph executable = finish(gpu, stream);
  gpu.begin_capture(stream);
  void* const second = use_scratch(gpu, pool, stream, 2);
  const rig::graph newer = gpu.end_capture(stream);
  executable = gpu.update(executable, newer);
  gpu.destroy(newer);
  gpu.busy(stream);
  gpu.synchronize(stream);
  const std::vector<segment_info> segments = pool.pool().snapshot().segments;
  CHECK(std::any_of(segments.begin(), segments.end(), [&](const segment_info& segment) {
    return segment.address == second && segment.owner == segment_owner::graph;
  }));
  check_replay_harms_nothing(gpu, pool, executable, stream);
}

TEST_CASE("a destroyed graph keeps its memory until its last launch has ended") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream stream = gpu.stream();
  gpu.begin_capture(stream);
  void* const scratch = use_scratch(gpu, pool, stream, 1);
  const rig::graph executable = finish(gpu, stream);
  gpu.busy(stream);
  gpu.launch(executable, stream);
  gpu.destroy(executable);
  void* const next = pool.allocate(cpu, size);
  CHECK((!overlap(next, scratch, size) || !gpu.is_busy(stream)));
  pool.free(cpu, next);
  CHECK(gpu.eventually([&] { return pool.drains(); }));
}

TEST_CASE("a graph gets no memory that its stream's earlier work still uses") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream stream = gpu.stream();
  CUstream elsewhere = gpu.stream();
  void* const earlier = pool.allocate(stream, size);
  gpu.busy(stream, 200);
  gpu.write(stream, earlier, size, 1);
  pool.free(stream, earlier);

  gpu.begin_capture(stream);
  void* const result = pool.allocate(stream, size);
  gpu.write(stream, result, size, 2);
  const rig::graph executable = finish(gpu, stream);
  gpu.launch(executable, elsewhere);
  gpu.wait(elsewhere, stream);
  gpu.expect(elsewhere, result, size, 2);
  pool.free(elsewhere, result);
  check_replay_harms_nothing(gpu, pool, executable, elsewhere);
}

TEST_CASE("a block that escapes its capture stays the graph's after its free") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream stream = gpu.stream();
  gpu.begin_capture(stream);
  void* const escaped = pool.allocate(stream, size);
  gpu.write(stream, escaped, size, 1);
  const rig::graph executable = finish(gpu, stream);
  pool.free(GENERATE(true, false) ? stream : nullptr, escaped);
  check_replay_harms_nothing(gpu, pool, executable, stream);
}

TEST_CASE("a block that outlives its graph stays valid") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream stream = gpu.stream();
  gpu.begin_capture(stream);
  void* const result = pool.allocate(stream, size);
  gpu.write(stream, result, size, 1);
  const rig::graph executable = finish(gpu, stream);
  gpu.launch(executable, stream);
  gpu.destroy(executable);
  CHECK(gpu.eventually([&] { return pool.pool().snapshot().segments.at(0).owner != segment_owner::graph; }));
  pool.trim();
  use_scratch(gpu, pool, stream, 2);
  gpu.expect(stream, result, size, 1);
  pool.free(stream, result);
  CHECK(pool.drains());
}

TEST_CASE("an ordinary block freed inside a capture stays the graph's") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream stream = gpu.stream();
  pool.earn_allowance(stream);
  void* const ordinary = pool.allocate(stream, size);
  gpu.begin_capture(stream);
  gpu.write(stream, ordinary, size, 1);
  pool.free(stream, ordinary);
  check_replay_harms_nothing(gpu, pool, finish(gpu, stream), stream);
}

TEST_CASE("an abandoned or invalidated capture gives its memory back, after the work from before it") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const bool invalidated = GENERATE(false, true);
  const subject pool{which};
  CUstream stream = gpu.stream();
  CUstream other = gpu.stream();
  void* const ordinary = pool.allocate(cpu, size);
  gpu.busy(stream, 200);
  gpu.write(stream, ordinary, size, 1);

  gpu.begin_capture(stream);
  void* const captured = pool.allocate(stream, size);
  unsigned long long id = 0;
  if (invalidated) detail::driver().stream_id(stream, &id);
  pool.free(stream, captured);
  pool.free(stream, ordinary);
  pool.free(stream, pool.allocate(stream, size));
  const rig::graph abandoned = gpu.end_capture(stream);
  CHECK((abandoned.handle == nullptr) == invalidated);
  if (!invalidated) gpu.destroy(abandoned);
  gpu.busy(other, 10);
  gpu.synchronize(other);

  std::vector<void*> blocks(9);
  for (void*& block : blocks) gpu.write(other, block = pool.allocate(cpu, size), size, 2);
  gpu.wait(other, stream);
  for (void* block : blocks) {
    gpu.expect(other, block, size, 2);
    pool.free(other, block);
  }
  CHECK(gpu.eventually([&] { return pool.drains(); }));
}

TEST_CASE("the branches of a capture share memory only along its dependencies") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const bool recorded = GENERATE(false, true);
  const subject pool{which};
  constexpr std::size_t large = 3 * MiB;
  CUstream trunk = gpu.stream();
  CUstream branch = gpu.stream();
  gpu.begin_capture(trunk);
  void* const shared = pool.allocate(trunk, large);
  gpu.write(trunk, shared, large, 1);
  gpu.wait(branch, trunk);
  gpu.expect(branch, shared, large, 1);
  if (recorded) pool.record_stream(shared, branch);
  pool.free(recorded ? trunk : branch, shared);
  use_scratch(gpu, pool, branch, 2);

  void* const before_join = pool.allocate(trunk, large);
  gpu.write(trunk, before_join, large, 3);
  gpu.wait(trunk, branch);
  void* const after_join = pool.allocate(trunk, large);
  gpu.write(trunk, after_join, large, 4);
  CHECK(!overlap(before_join, shared, large));
  CHECK(after_join == shared);
  pool.free(trunk, before_join);
  pool.free(trunk, after_join);
  check_replay_harms_nothing(gpu, pool, finish(gpu, trunk), trunk);
}

TEST_CASE("another thread's calls leave a capture intact") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream stream = gpu.stream(GENERATE(true, false));
  CUstream other = gpu.stream();
  void* const from_before = pool.allocate(stream, size);
  pool.free(stream, pool.allocate(stream, 4 * MiB));
  gpu.begin_capture(stream);
  use_scratch(gpu, pool, stream, 1);
  std::thread{[&] {
    gpu.adopt_thread();
    pool.free(other, from_before);
    for (CUstream on : {other, CU_STREAM_LEGACY, CUstream{}}) pool.free(on, pool.allocate(on, 8 * MiB));
    pool.pool().set_attribute(attributes::reserved_mem_high, 0);
    (void)pool.pool().is_accessible_from(0);
    (void)pool.statistics();
    subject{which}.earn_allowance(other);
  }}.join();
  use_scratch(gpu, pool, stream, 2);
  check_replay_harms_nothing(gpu, pool, finish(gpu, stream), stream);
}

TEST_CASE("a graph outlives its pool") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  std::optional<subject> pool{which};
  CUstream stream = gpu.stream();
  gpu.begin_capture(stream);
  use_scratch(gpu, *pool, stream, 1);
  pool.reset();
  const rig::graph executable = finish(gpu, stream);
  const subject next{which};
  next.trim();
  gpu.launch(executable, stream);
  CHECK(gpu.faults() == nothing);
  gpu.destroy(executable);
  CHECK(gpu.eventually([&] { return next.drains() && no_pool_is_ending(); }));
}
