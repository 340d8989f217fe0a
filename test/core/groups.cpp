// Graphs that share their scratch memory.
#include <core/steps.hpp>
#include <optional>

using namespace cupool;
using namespace cupool::test;

namespace {

/// Captures what `body` queues.
template <class Body>
rig::graph capture_in(const graph_group& group, rig& gpu, CUstream stream, Body body) {
  gpu.begin_capture(stream);
  group.join(stream);
  body();
  return finish(gpu, stream);
}

void* written(rig& gpu, const subject& pool, CUstream stream, std::size_t bytes, std::uint8_t value) {
  void* const block = pool.allocate(stream, bytes);
  gpu.write(stream, block, bytes, value);
  return block;
}

void check_and_free(rig& gpu, const subject& pool, CUstream stream, void* block, std::size_t bytes,
                    std::uint8_t value) {
  gpu.expect(stream, block, bytes, value);
  pool.free(stream, block);
}

void use_scratch(rig& gpu, const subject& pool, CUstream stream, std::size_t bytes, std::uint8_t value) {
  check_and_free(gpu, pool, stream, written(gpu, pool, stream, bytes, value), bytes, value);
}

}  // namespace

TEST_CASE("the graphs of a group take the scratch memory of the largest, in any order of capture") {
  checked_rig gpu;
  const subject pool = cached_device_pool();
  CUstream stream = gpu.stream();
  const bool rising = GENERATE(false, true);
  std::optional<graph_group> group{pool.pool()};
  CHECK(group->shares_memory());
  std::vector<rig::graph> graphs;
  for (std::uint8_t i = 1; i <= 8; ++i) {
    const std::size_t bytes = (rising ? i : 9 - i) * 8 * MiB;
    graphs.push_back(capture_in(*group, gpu, stream, [&] { use_scratch(gpu, pool, stream, bytes, i); }));
  }
  group.reset();
  const pool_statistics now = pool.statistics();
  CHECK((now.reserved_bytes == 64 * MiB && now.cached_bytes == 64 * MiB));
  CHECK(now.peak_reserved_bytes == 128 * MiB);
  pool.trim();
  for (const rig::graph graph : graphs) gpu.launch(graph, stream);

  gpu.destroy(graphs[rising ? 7 : 0]);
  CHECK(gpu.eventually([&] { return pool.statistics().reserved_bytes == 56 * MiB; }));
  gpu.busy(stream);
  for (int i = rising ? 0 : 1; i < (rising ? 7 : 8); ++i)
    gpu.launch(graphs[i], stream), gpu.destroy(graphs[i]);
  CHECK(gpu.eventually([&] { return pool.drains(); }));
}

TEST_CASE("blocks that outlive their captures stay intact, in whatever order a group's graphs run") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream stream = gpu.stream();
  const graph_group group{pool.pool()};
  CHECK(group.shares_memory() == (which.memory == kind::device && pool.caches() && !pool.is_plain()));
  const std::size_t bytes = GENERATE(KiB, 4 * MiB);
  std::vector<rig::graph> graphs;
  std::vector<void*> results;
  graphs.reserve(3);
  for (std::uint8_t i = 0; i < 3; ++i) {
    graphs.push_back(capture_in(group, gpu, stream, [&] {
      use_scratch(gpu, pool, stream, 3 * bytes, 0xee);
      results.push_back(written(gpu, pool, stream, bytes, i));
      use_scratch(gpu, pool, stream, 2 * bytes, 0xdd);
    }));
  }
  for (const int i : {2, 0, 1, 0}) gpu.launch(graphs[i], stream);
  for (const rig::graph graph : graphs) gpu.destroy(graph);
  gpu.synchronize(stream);
  pool.trim();
  gpu.busy(stream);
  for (std::uint8_t i = 0; i < 3; ++i) check_and_free(gpu, pool, stream, results[i], bytes, i);
  CHECK(gpu.eventually([&] { return pool.drains(); }));
}

TEST_CASE(
    "inside one graph of a group, blocks share pages only if one is freed before the other is allocated") {
  checked_rig gpu;
  const subject pool = cached_device_pool();
  CUstream stream = gpu.stream();
  const rig::graph graph = capture_in(graph_group{pool.pool()}, gpu, stream, [&] {
    void* const lasting = written(gpu, pool, stream, 4 * MiB, 100);
    void* previous = written(gpu, pool, stream, 8 * MiB, 0);
    for (std::uint8_t i = 1; i <= 20; ++i) {
      void* const next = written(gpu, pool, stream, 8 * MiB, i);
      check_and_free(gpu, pool, stream, std::exchange(previous, next), 8 * MiB, i - 1);
    }
    check_and_free(gpu, pool, stream, previous, 8 * MiB, 20);
    check_and_free(gpu, pool, stream, lasting, 4 * MiB, 100);
  });
  CHECK(pool.statistics().reserved_bytes == 20 * MiB);
  gpu.launch(graph, stream);
  gpu.destroy(graph);
}

TEST_CASE("the branches of a graph in a group share no pages with each other") {
  checked_rig gpu;
  const subject pool = cached_device_pool();
  CUstream stream = gpu.stream(), branch = gpu.stream();
  const graph_group group{pool.pool()};
  std::vector<rig::graph> graphs(2);
  for (rig::graph& graph : graphs) {
    graph = capture_in(group, gpu, stream, [&] {
      void* const input = written(gpu, pool, stream, 2 * MiB, 3);
      gpu.wait(branch, stream);
      gpu.expect(branch, input, 2 * MiB, 3);
      pool.record_use(input, branch);
      void* const slow = written(gpu, pool, branch, 4 * MiB, 1);
      gpu.busy(branch);
      check_and_free(gpu, pool, branch, slow, 4 * MiB, 1);
      gpu.busy(stream, 30);
      use_scratch(gpu, pool, stream, 4 * MiB, 2);
      gpu.wait(stream, branch);
      pool.free(stream, input);
    });
  }
  CHECK(pool.statistics().reserved_bytes == 10 * MiB);
  for (const rig::graph graph : graphs) gpu.launch(graph, stream), gpu.destroy(graph);
}

TEST_CASE("two groups share nothing, and so can run at once") {
  checked_rig gpu;
  const subject pool = cached_device_pool();
  std::vector<std::pair<rig::graph, CUstream>> graphs;
  for (const std::uint8_t value : {1, 2}) {
    CUstream stream = gpu.stream();
    graphs.emplace_back(capture_in(graph_group{pool.pool()}, gpu, stream,
                                   [&] {
                                     void* const block = written(gpu, pool, stream, 4 * MiB, value);
                                     gpu.busy(stream);
                                     check_and_free(gpu, pool, stream, block, 4 * MiB, value);
                                   }),
                        stream);
  }
  for (const auto& [graph, stream] : graphs) gpu.launch(graph, stream), gpu.destroy(graph);
}

TEST_CASE("a group's pages count against the limit, and take the room of what is cached") {
  checked_rig gpu;
  const subject pool = cached_device_pool(capped_at(64 * MiB));
  CUstream stream = gpu.stream();
  pool.free(cpu, pool.allocate(cpu, 60 * MiB));
  const graph_group group{pool.pool()};
  std::vector<rig::graph> graphs(6);
  for (rig::graph& graph : graphs)
    graph = capture_in(group, gpu, stream, [&] { use_scratch(gpu, pool, stream, 30 * MiB, 1); });
  CHECK_THROWS_AS(pool.allocate(stream, 36 * MiB), out_of_memory);
  pool.free(stream, pool.allocate(stream, 34 * MiB));
  for (const rig::graph graph : graphs) gpu.launch(graph, stream), gpu.destroy(graph);
}

TEST_CASE("joining a group at the wrong time is refused, and leaves the capture intact") {
  checked_rig gpu;
  const subject pool = cached_device_pool();
  CUstream stream = gpu.stream();
  const graph_group group{pool.pool()}, other{pool.pool()};
  CHECK_THROWS_SAYING(group.join(stream), std::invalid_argument, "not capturing");
  gpu.begin_capture(stream);
  SECTION("after an allocation") {
    use_scratch(gpu, pool, stream, KiB, 1);
    CHECK_THROWS_SAYING(group.join(stream), std::invalid_argument, "join first");
  }
  SECTION("after joining another") {
    other.join(stream);
    other.join(stream);
    CHECK_THROWS_SAYING(group.join(stream), std::invalid_argument, "another group");
  }
  gpu.destroy(finish(gpu, stream));
}
