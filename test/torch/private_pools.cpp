// The pools of graphs, and what NCCL may register of them.
#include "stage.hpp"

using namespace cupool;
using namespace cupool::test;

namespace {

/// Leaves two gaps of 16 MiB in its pool, and needs 32 MiB. Returns what is still live.
std::vector<void*> outgrow_gaps(torch_stage& stage) {
  std::array<void*, 4> blocks{};
  for (std::uint32_t value = 0; value < 4; ++value) blocks[value] = stage.fill({stage.main}, 16 * MiB, value);
  stage.free(blocks[0]);
  stage.free(blocks[2]);
  void* const large = stage.fill({stage.main}, 32 * MiB, 9);
  stage.machine.expect(stage.main, blocks[1], 16 * MiB, 1);
  stage.machine.expect(stage.main, blocks[3], 16 * MiB, 3);
  return {blocks[1], blocks[3], large};
}

/// Follows NCCL's hook.
struct registrar final : listener {
  std::set<std::uintptr_t> registered;

  void hear(int /*device*/, const event& heard) noexcept override {
    if (!heard.label.fixed) return;
    if (heard.what == event::kind::segment_added) CHECK(registered.insert(heard.address).second);
    if (heard.what == event::kind::segment_removed) CHECK(registered.erase(heard.address) == 1);
  }
};

}  // namespace

TEST_CASE("graphs in one pool need the memory of the largest, in any order of size") {
  torch_stage stage;
  const bool growing = GENERATE(true, false);
  std::vector<CUgraph> graphs;
  for (std::size_t turn = 1; turn <= 16; ++turn) {
    graphs.push_back(stage.capture(stage.main, graph_pool, [&] {
      void* const first = stage.fill({stage.main}, 4 * MiB * (growing ? turn : 17 - turn));
      stage.free(stage.fill({stage.main}, 2 * MiB, 2));
      stage.free(first);
    }));
  }
  stage.engine.empty_cache(no_private_pool);
  CHECK(stage.reserved() == 72 * MiB);  // The page of the small block is padded to 8 MiB.
  for (CUgraph graph : graphs) stage.machine.launch(graph, stage.side);
  for (CUgraph graph : graphs) stage.destroy(graph, graph_pool);
  stage.engine.empty_cache(no_private_pool);
  CHECK(stage.reserved() == 0);
}

TEST_CASE("a graph's scattered free pages serve a larger block, and a second capture maps nothing") {
  torch_stage stage;
  const auto work = [&] {
    for (void* block : outgrow_gaps(stage)) stage.free(block);
  };
  CUgraph first = stage.capture(stage.main, graph_pool, work);
  const std::uint64_t mappings = stage.machine.calls("cuMemMap");
  CUgraph second = stage.capture(stage.main, graph_pool, work);
  CHECK(stage.machine.calls("cuMemMap") == mappings);
  CHECK(stage.machine.count().page_bytes == 64 * MiB);
  CHECK(stage.read().reserved_bytes.all.peak == 64 * MiB);
  for (CUgraph graph : {first, second})
    stage.machine.launch(graph, stage.main), stage.destroy(graph, graph_pool);
}

TEST_CASE("a tensor outlives its graph's pool, which releases the rest") {
  torch_stage stage;
  std::vector<void*> live;
  CUgraph graph = stage.capture(stage.main, graph_pool, [&] { live = outgrow_gaps(stage); });
  stage.machine.keep_busy(stage.side, 1000);
  stage.machine.launch(graph, stage.side);
  stage.free(live[0]);
  stage.free(live[1]);
  stage.destroy(graph, graph_pool);
  stage.engine.empty_cache(no_private_pool);
  CHECK(stage.machine.count().page_bytes == 32 * MiB);
  stage.machine.expect(stage.side, live[2], 32 * MiB, 9);
}

TEST_CASE("a tensor from one graph lasts as long as a later graph of another pool") {
  torch_stage stage;
  const pool_id other_pool{2, 0};
  void* passed = nullptr;
  CUgraph first = stage.capture(stage.main, graph_pool, [&] { passed = stage.fill({stage.main}, 8 * MiB); });
  CUgraph second =
      stage.capture(stage.main, other_pool, [&] { stage.machine.write(stage.main, passed, 8 * MiB, 2); });
  stage.free(passed);
  stage.destroy(first, graph_pool);
  stage.engine.empty_cache(no_private_pool);
  stage.machine.keep_busy(stage.side, 1000);
  stage.machine.launch(second, stage.side);
  stage.destroy(second, other_pool);
  stage.engine.empty_cache(no_private_pool);
  CHECK(stage.reserved() == 0);
}

TEST_CASE("two pools that are captured into in turn do not grow") {
  torch_stage stage;
  const std::array<pool_id, 2> pools{graph_pool, {2, 0}};
  std::array<void*, 2> outputs{};
  std::vector<CUgraph> graphs;
  for (std::size_t turn = 0; turn < 12; ++turn) {
    void*& output = outputs[turn % 2];
    if (output != nullptr) stage.free(output);
    graphs.push_back(
        stage.capture(stage.main, pools[turn % 2], [&] { output = stage.fill({stage.main}, 8 * MiB); }));
  }
  CHECK(stage.reserved() == 16 * MiB);
  for (std::size_t turn = 0; turn < graphs.size(); ++turn) stage.destroy(graphs[turn], pools[turn % 2]);
}

TEST_CASE("a view stays mapped while its graph runs, even if the pool has no page to release") {
  torch_stage stage;
  CUgraph graph = stage.capture(stage.main, graph_pool, [&] {
    stage.free(outgrow_gaps(stage)[2]);
    for (int gap = 0; gap < 2; ++gap) stage.fill({stage.main}, 16 * MiB);
  });
  stage.machine.keep_busy(stage.side, 1000);
  stage.machine.launch(graph, stage.side);
  stage.destroy(graph, graph_pool);
  stage.engine.empty_cache(graph_pool);
  CHECK(stage.reserved() == 64 * MiB);
}

TEST_CASE("an ordinary tensor that a capture frees stays for its graph until its own stream allocates") {
  torch_stage stage;
  void* const state = stage.fill({stage.side}, 32 * MiB);
  stage.machine.synchronize_all();
  CUgraph graph = stage.capture(stage.main, graph_pool, [&] {
    stage.machine.expect(stage.main, state, 32 * MiB, 1);
    stage.free(state);
    stage.machine.advance(10);
    stage.fill({stage.main}, 32 * MiB, 2);
  });
  stage.fill({stage.main}, 32 * MiB, 3);
  stage.machine.launch(graph, stage.main);
  stage.destroy(graph, graph_pool);
}

TEST_CASE("a shortage on one GPU does not break a capture on another") {
  torch_stage stage{with_gpus(2)};
  stage.pools.set_max_pool_size(64 * MiB);
  private_pools& other = stage.engine.device(1).pools();
  other.retain(mem_pool, nullptr);
  stage.allocate({nullptr, 1}, 512);  // The rest of its page makes a trim wait.
  other.begin_route(mem_pool, [](CUstream) { return true; });
  CUgraph graph = stage.capture(stage.main, graph_pool, [&] {
    CHECK_THROWS_AS(stage.allocate({nullptr, 1}, 128 * MiB), out_of_memory);
  });
  other.end_route(mem_pool);
  for (int references = 0; references < 2; ++references) other.release(mem_pool);
  stage.destroy(graph, graph_pool);
}

TEST_CASE("a checkpoint brings blocks back where they were, and later captures keep clear of them") {
  torch_stage stage;
  std::vector<void*> live;
  CUgraph first = stage.capture(stage.main, graph_pool, [&] { live = outgrow_gaps(stage); });
  const std::shared_ptr<checkpoint> saved = stage.device().pools().save(graph_pool);
  for (void* block : live) stage.free(block);
  void* stale = nullptr;
  stage.use(graph_pool, [&] { stale = stage.allocate({stage.main}, 64 * MiB); });

  const restoration done = stage.restore(*saved);
  std::sort(live.begin(), live.end());
  CHECK(done.freed == std::vector{stale});
  CHECK(done.allocated == live);
  CHECK(stage.device().pools().live_blocks_of(graph_pool) == live);
  CUgraph second = stage.capture(stage.main, graph_pool, [&] { stage.fill({stage.main}, 16 * MiB, 7); });
  CHECK(stage.reserved() == 80 * MiB);

  for (void* block : live) stage.free(block);
  for (CUgraph graph : {first, second}) stage.destroy(graph, graph_pool);
  stage.engine.empty_cache(no_private_pool);
  CHECK_THROWS_SAYING(stage.restore(*saved), std::runtime_error, "has released");
}

TEST_CASE("a block that another stream of the capture has used is not reused in that capture") {
  torch_stage stage;
  const bool lasts = GENERATE(true, false);
  void* shared = nullptr;
  CUgraph first = stage.capture(stage.main, graph_pool, [&] {
    shared = stage.fill({stage.main}, 4 * MiB);
    stage.machine.wait(stage.side, stage.main);
    stage.machine.expect(stage.side, shared, 4 * MiB, 1);
    stage.engine.record_stream(shared, {stage.side, 0, lasts});
    stage.free(shared);
    stage.device().pools().end_route(graph_pool);  // As at a conditional node.
    stage.begin_route_of_capture(stage.main, graph_pool);
    stage.device().pools().release(graph_pool);
    CHECK(stage.fill({stage.main}, 4 * MiB, 2) != shared);
    stage.machine.wait(stage.main, stage.side);
  });
  stage.machine.launch(first, stage.main);
  stage.machine.synchronize_all();
  CUgraph second =
      stage.capture(stage.main, graph_pool, [&] { CHECK(stage.allocate({stage.main}, 4 * MiB) == shared); });
  for (CUgraph graph : {first, second}) stage.destroy(graph, graph_pool);
}

TEST_CASE("the stream of a conditional node's body is not touched once it is destroyed") {
  torch_stage stage;
  void* const input = stage.allocate({stage.side}, 4 * MiB);
  void *outer = nullptr, *result = nullptr;
  CUstream body = stage.machine.create_stream();
  CUgraph graph = stage.capture(stage.main, graph_pool, [&] {
    outer = stage.allocate({stage.main}, 4 * MiB);
    stage.machine.wait(body, stage.main);
    result = stage.fill(stage.foreign(body), 4 * MiB);
    for (void* used : {input, outer}) stage.engine.record_stream(used, stage.foreign(body));
    stage.machine.wait(stage.main, body);
  });
  stage.machine.destroy_stream(body);
  for (void* block : {input, outer, result}) stage.free(block);
  stage.destroy(graph, graph_pool);
  stage.engine.empty_cache(no_private_pool);
  CHECK(stage.reserved() == 0);
}

TEST_CASE("empty_cache leaves a capture alone, and works again after one whose failure was not reported") {
  torch_stage stage;
  stage.free(stage.fill({stage.side}, 64 * MiB));
  stage.begin_capture(stage.main, graph_pool);
  stage.free(stage.fill({stage.main}, 4 * MiB));
  stage.engine.empty_cache(no_private_pool);
  CUgraph graph = stage.machine.end_capture(stage.main);
  REQUIRE(graph != nullptr);
  stage.machine.destroy_graph(graph);

  stage.engine.empty_cache(no_private_pool);
  CHECK(stage.reserved() == 0);
  if (GENERATE(false, true)) {  // A program may clean up by itself.
    stage.device().pools().end_route(graph_pool);
    stage.device().pools().release(graph_pool);
  }
  CHECK_THROWS_SAYING(stage.device().pools().end_route(mem_pool), std::runtime_error,
                      "no allocations routed");
}

TEST_CASE("another thread does not take a capture that is about to begin for one that has failed") {
  torch_stage stage;
  stage.device().pools().begin_route(graph_pool, [](CUstream) { return true; });
  stage.device().pools().mark_capture(graph_pool, {stage.main});
  std::thread{[&] { stage.engine.empty_cache(no_private_pool); }}.join();
  CHECK(stage.device().pools().references_to(graph_pool) == 1);
  stage.device().pools().end_route(graph_pool);
  stage.device().pools().release(graph_pool);
}

TEST_CASE("private pools count against the limit, and take the place of cached memory") {
  torch_stage stage;
  const std::size_t limit = GENERATE(std::size_t{0}, 128 * MiB);
  const pool_id pool = GENERATE(graph_pool, mem_pool);
  stage.pools.set_max_pool_size(limit);
  if (pool == mem_pool) stage.device().pools().retain(pool, nullptr);
  stage.free(stage.fill({stage.main}, 100 * MiB));
  stage.machine.synchronize_all();

  void* block = nullptr;
  stage.use(pool, [&] {
    block = stage.fill({stage.main}, 100 * MiB);
    if (limit != 0) CHECK_THROWS_AS(stage.allocate({stage.main}, 30 * MiB), out_of_memory);
  });
  const pool_statistics now = stage.pools.get(memory_kind::device, 0).statistics();
  CHECK(std::tuple{now.live_bytes, now.reserved_bytes, now.peak_reserved_bytes} ==
        std::tuple{100 * MiB, 100 * MiB, 100 * MiB});
  if (limit != 0)
    CHECK_THROWS_SAYING(stage.allocate({stage.main}, 30 * MiB), out_of_memory, "100.0 MiB live");

  stage.free(block);
  if (pool == mem_pool) stage.device().pools().release(pool);
  stage.fill({stage.main}, 120 * MiB);
}

TEST_CASE("once NCCL may register everything, it sees no pages, and each segment stays until it is told") {
  registrar nccl;
  torch_stage stage;
  void* const early = stage.fill({stage.main}, 8 * MiB);
  stage.engine.allow_registration();
  stage.engine.set_listeners(&nccl, nullptr);
  CHECK(stage.device().snapshot(no_private_pool).empty());

  const std::uint64_t mappings = stage.machine.calls("cuMemMap");
  std::vector<void*> live = outgrow_gaps(stage);
  CUgraph graph =
      stage.capture(stage.main, graph_pool, [&] { live.push_back(stage.fill({stage.main}, 512)); });
  CHECK(stage.machine.calls("cuMemMap") == mappings);
  CHECK(nccl.registered.size() == 6);
  CHECK(stage.device().snapshot(no_private_pool).size() == 6);

  live.push_back(early);
  for (void* block : live) stage.free(block);
  stage.destroy(graph, graph_pool);
  stage.engine.empty_cache(no_private_pool);
  CHECK(nccl.registered.empty());
  CHECK(stage.reserved() == 0);
}

TEST_CASE("a peer that is let in reaches ordinary tensors and those of graphs") {
  torch_stage stage{with_gpus(3)};
  void* const ordinary = stage.allocate({stage.main}, 4 * MiB);
  void* captured = nullptr;
  CUgraph graph =
      stage.capture(stage.main, graph_pool, [&] { captured = stage.allocate({stage.main}, 4 * MiB); });
  stage.engine.let_peer_in(0, 2);
  for (void* block : {ordinary, captured}) {
    CHECK(stage.machine.can_reach(2, block));
    CHECK_FALSE(stage.machine.can_reach(1, block));
  }
  stage.destroy(graph, graph_pool);
}

TEST_CASE("a failure of the driver while a graph's pool grows loses no memory and no room") {
  torch_stage stage;
  stage.pools.set_max_pool_size(64 * MiB);
  const std::string call = GENERATE("cuMemCreate", "cuMemMap", "cuMemSetAccess");
  stage.use(graph_pool, [&] {
    stage.machine.fail(call, CUDA_ERROR_UNKNOWN);
    CHECK_THROWS_SAYING(stage.allocate({stage.main}, 16 * MiB), cuda_error, call);
    CHECK(stage.machine.count().page_bytes == 0);
    outgrow_gaps(stage);
  });
}

TEST_CASE("a capture reuses a block once its stream has waited for those that it was recorded on") {
  torch_stage stage;
  const bool is_wanted = GENERATE(true, false);
  const int case_number = GENERATE(0, 1, 2, 3);
  const bool waits = case_number != 1, waits_for_the_end = case_number != 2, knows_stream = case_number != 3;
  CAPTURE(is_wanted, case_number);
  stage.device().pools().follow_captures(is_wanted);
  CUstream idle = stage.machine.create_stream();
  CUgraph graph = stage.capture(stage.main, graph_pool, [&] {
    for (std::uint32_t round = 0; round < 8; ++round) {
      void* const block = stage.fill({stage.main}, 64 * MiB, round);
      stage.machine.wait(stage.side, stage.main);
      stage.machine.expect(stage.side, block, 64 * MiB, round);
      stage.engine.record_stream(block, {stage.side, 0, knows_stream});
      stage.machine.wait(idle, stage.main);
      stage.engine.record_stream(block, {idle});
      stage.free(block);
      if (waits)
        stage.machine.wait(stage.main, stage.side,
                           waits_for_the_end ? simulator::edge::plain : simulator::edge::programmatic);
    }
    stage.machine.wait(stage.main, stage.side);
  });
  stage.machine.launch(graph, stage.main);
  if (is_wanted && case_number == 0) CHECK(stage.reserved() == 64 * MiB);
  if (!is_wanted || case_number == 1 || case_number == 3) CHECK(stage.reserved() == 512 * MiB);
  stage.machine.synchronize_all();
  stage.destroy(graph, graph_pool);
}

TEST_CASE("a graph's memory is mapped in few pages, and with little padding") {
  torch_stage stage;
  const std::size_t size = GENERATE(3 * MiB, 24 * MiB, 256 * MiB), total = 3072 * MiB;
  std::vector<void*> blocks;
  stage.use(graph_pool, [&] {
    while (blocks.size() < total / size) blocks.push_back(stage.allocate({stage.main}, size));
  });
  CHECK(stage.machine.count().pages <= total / (16 * MiB));
  CHECK(stage.reserved() <= total + 20 * MiB);
}
