// Ordinary tensors that a graph goes on using after their free.
#include "stage.hpp"

using namespace cupool;
using namespace cupool::test;

TEST_CASE("a freed tensor that a graph uses stays at its address, and with its stream") {
  torch_stage stage;
  const std::size_t bytes = GENERATE(4 * KiB, 128 * MiB);
  const bool is_recorded = GENERATE(false, true), is_freed_in_capture = GENERATE(false, true);
  void* const scratch = stage.fill({stage.side}, bytes);
  if (is_recorded) stage.engine.record_stream(scratch, {stage.main});
  stage.machine.synchronize_all();
  CUgraph graph = stage.capture(stage.side, graph_pool, [&] {
    stage.machine.write(stage.side, scratch, bytes, 5);
    if (is_freed_in_capture) stage.free(scratch);
  });
  if (!is_freed_in_capture) stage.free(scratch);
  stage.read();
  stage.machine.synchronize_all();
  CHECK(stage.read().active_blocks.all.current == 0);

  // Its own stream may have it, as on PyTorch's allocator, but that does not set it free.
  void* const half = stage.allocate({stage.side}, bytes / 2);
  CHECK(half == scratch);
  stage.free(half);
  const std::array victims{stage.fill({stage.main}, bytes, 2), stage.fill({stage.main}, bytes, 2)};
  stage.free(stage.allocate({stage.side}, 2 * bytes));
  stage.machine.synchronize_all();
  stage.machine.launch(graph, stage.main);
  for (void* victim : victims) stage.machine.expect(stage.main, victim, bytes, 2);
  stage.destroy(graph, graph_pool);
}

TEST_CASE("such a tensor's memory comes back with the graph's end, at empty_cache, or when memory runs out") {
  torch_stage stage;
  stage.pools.set_max_pool_size(320 * MiB);
  void* const unused = stage.fill({stage.side}, 200 * MiB);
  CUgraph graph = stage.capture(stage.side, graph_pool, [] {});
  stage.free(unused);
  stage.machine.synchronize_all();
  SECTION("the graph's end") {
    stage.destroy(std::exchange(graph, nullptr), graph_pool);
    stage.fill({stage.main}, 100 * MiB);
    CHECK(stage.reserved() == 200 * MiB);
  }
  SECTION("empty_cache") {
    stage.engine.empty_cache(no_private_pool);
    CHECK(stage.reserved() == 0);
  }
  SECTION("exhaustion") { CHECK(stage.fill({stage.main}, 300 * MiB) != nullptr); }
  if (graph != nullptr) stage.destroy(graph, graph_pool);
}

TEST_CASE("a graph's end frees only the tensors that no earlier graph may use") {
  torch_stage stage;
  void* const earlier = stage.fill({stage.side}, 64 * MiB);
  CUgraph first =
      stage.capture(stage.side, graph_pool, [&] { stage.machine.write(stage.side, earlier, 64 * MiB, 5); });
  void* const later = stage.fill({stage.side}, 64 * MiB);
  CUgraph second = stage.capture(stage.side, {2, 0}, [] {});
  for (void* block : {earlier, later}) stage.free(block);
  stage.machine.synchronize_all();
  stage.destroy(second, {2, 0});
  const std::array victims{stage.fill({stage.main}, 64 * MiB, 2), stage.fill({stage.main}, 64 * MiB, 2)};
  CHECK(victims[0] == later);
  stage.machine.launch(first, stage.main);
  for (void* victim : victims) stage.machine.expect(stage.main, victim, 64 * MiB, 2);
  stage.destroy(first, graph_pool);
}

TEST_CASE("a tensor from after a capture is shared as any other") {
  torch_stage stage;
  CUgraph graph = stage.capture(stage.side, graph_pool, [] {});
  stage.free(stage.fill({stage.side}, 200 * MiB));
  stage.machine.synchronize_all();
  stage.fill({stage.main}, 200 * MiB);
  CHECK(stage.reserved() == 200 * MiB);
  stage.destroy(graph, graph_pool);
}

TEST_CASE("a part of such a tensor waits for the streams that it is recorded on") {
  torch_stage stage;
  void* const anchored = stage.allocate({stage.main}, 8 * MiB);
  CUgraph graph = stage.capture(stage.side, graph_pool, [] {});
  stage.free(anchored);
  void* const part = stage.fill({stage.main}, 4 * MiB);
  REQUIRE(part == anchored);
  stage.machine.wait(stage.side, stage.main);
  stage.machine.keep_busy(stage.side, 1000);
  stage.machine.expect(stage.side, part, 4 * MiB, 1);
  stage.engine.record_stream(part, {stage.side});
  stage.free(part);
  CHECK(stage.fill({stage.main}, 8 * MiB, 2) != anchored);
  stage.machine.synchronize_all();
  CHECK(stage.fill({stage.main}, 8 * MiB, 2) == anchored);
  stage.destroy(graph, graph_pool);
}

TEST_CASE("a capture that nobody has announced reuses its blocks, and anchors the earlier ones") {
  torch_stage stage;
  const torch_stream own{stage.side, 0, /*lasts=*/GENERATE(true, false)};
  void* const scratch = stage.fill(own, 64 * MiB);
  stage.machine.synchronize_all();
  stage.machine.begin_capture(stage.side);
  stage.machine.write(stage.side, scratch, 64 * MiB, 5);
  for (int step = 0; step < 10; ++step) stage.free(stage.fill(own, 32 * MiB));
  CUgraph graph = stage.machine.end_capture(stage.side);
  REQUIRE(graph != nullptr);
  CHECK(stage.reserved() < 140 * MiB);
  stage.free(scratch);
  void* const victim = stage.fill({stage.main}, 64 * MiB, 2);
  stage.machine.launch(graph, stage.main);
  stage.machine.expect(stage.main, victim, 64 * MiB, 2);
  stage.machine.synchronize_all();
  stage.machine.destroy_graph(graph);
}
