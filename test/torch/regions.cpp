// Tensors with tags, their sleep, and overflow under PyTorch's rules.
#include <core/settings.hpp>
#include <future>
#include <thread>

#include "stage.hpp"

using namespace cupool;
using namespace cupool::test;

namespace {

const std::string weights = "weights", kv_cache = "cache";

/// As `cupool.region`.
template <class Work>
auto tagged(const std::string& tag, Work work) {
  const auto leave = [earlier = own_tagging.tag](tagging* own) { own->tag = earlier; };
  const std::unique_ptr<tagging, decltype(leave)> at_return{&own_tagging, leave};
  own_tagging.tag = &tag;
  return work();
}

void* fill_tagged(torch_stage& stage, const std::string& tag, std::size_t bytes, std::uint32_t value) {
  return tagged(tag, [&] { return stage.fill({stage.main}, bytes, value); });
}

pool_statistics figures_of(torch_stage& stage) { return stage.device().pool().statistics(); }

}  // namespace

TEST_CASE("tags sleep and wake apart, and other tensors work meanwhile") {
  torch_stage stage;
  void* const kept = fill_tagged(stage, weights, 64 * MiB, 1);
  void* const dropped = fill_tagged(stage, kv_cache, 32 * MiB, 2);
  void* const other = stage.fill({stage.main}, 16 * MiB, 3);
  CHECK(stage.engine.sleep({&weights}, contents::keep) == 0);
  stage.machine.expect(stage.main, dropped, 32 * MiB, 2);
  stage.engine.sleep({&kv_cache}, contents::discard);
  const pool_statistics now = figures_of(stage);
  CHECK((now.live_bytes == 112 * MiB && now.host_bytes == 64 * MiB && now.cached_bytes == 0));
  CHECK((now.reserved_bytes == 16 * MiB && stage.machine.count().page_bytes == 16 * MiB));

  stage.machine.expect(stage.main, other, 16 * MiB, 3);
  stage.fill({stage.main}, 16 * MiB);
  CHECK_THROWS_SAYING(fill_tagged(stage, weights, KiB, 1), std::invalid_argument,
                      "region \"weights\" is asleep");
  stage.engine.wake({&weights}, backups::release);
  stage.machine.expect(stage.main, kept, 64 * MiB, 1);
  CHECK(figures_of(stage).reserved_bytes == 96 * MiB);
  CHECK(figures_of(stage).peak_reserved_bytes == 112 * MiB);
  stage.engine.wake({}, backups::release);
  stage.machine.write(stage.main, dropped, 32 * MiB, 4);
}

TEST_CASE("with no tag everything sleeps, and graphs still find what was freed under them") {
  torch_stage stage;
  void* const workspace = stage.fill({stage.side}, 8 * MiB, 1);
  void* const constant = tagged(weights, [&] { return stage.fill({stage.side}, 8 * MiB, 2); });
  stage.machine.synchronize_all();
  CUgraph graph = stage.capture(stage.side, graph_pool, [&] {
    stage.machine.expect(stage.side, workspace, 8 * MiB, 1);
    stage.machine.expect(stage.side, constant, 8 * MiB, 2);
    stage.free(stage.fill({stage.side}, 40 * MiB));
  });
  stage.free(workspace), stage.free(constant);
  stage.engine.sleep({}, contents::keep);
  CHECK(stage.machine.count().page_bytes == 0);
  CHECK(figures_of(stage).reserved_bytes == 0);
  CHECK(figures_of(stage).cached_bytes == 0);
  for (CUstream stream : {stage.main, stage.side})
    CHECK_THROWS_SAYING(stage.allocate({stream}, 4 * MiB), std::invalid_argument, "the pool is asleep");
  stage.engine.wake({&weights}, backups::release);
  CHECK(stage.machine.count().page_bytes == 8 * MiB);
  stage.engine.wake({nullptr}, backups::release);
  stage.machine.launch(graph, stage.main);
  stage.destroy(graph, graph_pool);
}

TEST_CASE("a graph's memory has the tag of its capture, whichever thread allocates it") {
  torch_stage stage;
  CUgraph graph = tagged(weights, [&] {
    return stage.capture(stage.side, graph_pool, [&] {
      CHECK_THROWS_SAYING(stage.engine.sleep({&weights}, contents::keep), std::invalid_argument,
                          "a graph capture is open");
      std::thread{[&] {
        stage.machine.set_device(0);
        stage.free(stage.fill({stage.side}, 40 * MiB));
      }}.join();
      own_tagging.is_paused = true;
      stage.free(stage.fill({stage.side}, 4 * MiB));
      own_tagging.is_paused = false;
    });
  });
  stage.engine.sleep({&weights}, contents::discard);
  CHECK(stage.machine.count().page_bytes == 4 * MiB);
  stage.engine.wake({}, backups::release);
  stage.machine.launch(graph, stage.main);
  stage.destroy(graph, graph_pool);
}

TEST_CASE("two tags take turns under a limit that has room for one") {
  torch_stage stage;
  stage.pools.set_max_pool_size(100 * MiB);
  void* const first = fill_tagged(stage, weights, 80 * MiB, 1);
  stage.engine.sleep({&weights}, contents::keep);
  void* const second = fill_tagged(stage, kv_cache, 80 * MiB, 2);
  CHECK_THROWS_SAYING(stage.engine.wake({&weights}, backups::release), out_of_memory,
                      "the pool's limit has room for 20.0 MiB");
  stage.engine.sleep({&kv_cache}, contents::keep);
  CHECK_THROWS_AS(stage.engine.wake({}, backups::release), out_of_memory);
  CHECK(stage.machine.count().page_bytes == 0);

  stage.free(stage.fill({stage.main}, 100 * MiB));
  stage.engine.wake({&weights}, backups::release);
  stage.machine.expect(stage.main, first, 80 * MiB, 1);
  CHECK_THROWS_AS(stage.allocate({stage.main}, 40 * MiB), out_of_memory);

  stage.free(second);
  stage.engine.empty_cache(no_private_pool);
  CHECK_THROWS_AS(stage.allocate({stage.main}, 40 * MiB), out_of_memory);
  stage.engine.wake({}, backups::release);
  CHECK((figures_of(stage).reserved_bytes == 80 * MiB && figures_of(stage).peak_reserved_bytes <= 100 * MiB));
}

TEST_CASE("a sleep says how much of a tag cannot sleep, and a pool that is not on pages refuses it") {
  const scoped_setting choice{"CUPOOL_BACKING", GENERATE("pages", "plain")};
  torch_stage stage;
  stage.device().pools().retain(mem_pool, nullptr);
  void* fixed = nullptr;
  stage.use(mem_pool, [&] { fixed = fill_tagged(stage, weights, 32 * MiB, 1); });
  fill_tagged(stage, weights, 32 * MiB, 2);
  if (stage.device().pool().pool().pages() != nullptr) {
    CHECK(stage.engine.sleep({&weights}, contents::discard) == 32 * MiB);
  } else {
    CHECK_THROWS_SAYING(stage.engine.sleep({&weights}, contents::discard), std::invalid_argument,
                        "backing is plain");
  }
  stage.machine.expect(stage.main, fixed, 32 * MiB, 1);
  stage.engine.wake({}, backups::release);
  stage.device().pools().release(mem_pool);
}

TEST_CASE("another framework's graph keeps its tagged memory until it is gone") {
  torch_stage stage;
  const auto array = [&] {
    return stage.device().allocate_tagged(&weights, stage.side, 8 * MiB, overflow::allowed);
  };
  stage.machine.begin_capture(stage.side);
  void* const scratch = array();
  stage.machine.write(stage.side, scratch, 8 * MiB, 1);
  stage.engine.free(scratch, {});
  CUgraph graph = stage.machine.end_capture(stage.side);
  void* const later = array();
  CHECK(later != scratch);
  stage.engine.free(later, {});
  stage.engine.empty_cache(no_private_pool);
  stage.machine.launch(graph, stage.main);
  stage.machine.destroy_graph(graph);
  stage.engine.empty_cache(no_private_pool);
  CHECK(stage.reserved() == 0);
}

TEST_CASE("a region is open to a GPU that comes into use later") {
  torch_stage stage{with_gpus(2)};
  void* const tensor = fill_tagged(stage, weights, MiB, 1);
  stage.allocate({nullptr, 1}, KiB);
  CHECK(stage.machine.can_write(1, tensor));
}

TEST_CASE("a large step overflows, and the next ones are all on the device again") {
  torch_stage stage;
  stage.pools.set_max_pool_size(100 * MiB);
  stage.pools.set_overflow_size(64 * MiB);
  const bool in_region = GENERATE(false, true);
  for (const std::size_t each : {30 * MiB, 40 * MiB, 30 * MiB, 30 * MiB}) {
    std::array<void*, 3> tensors{};
    for (void*& one : tensors)
      one = in_region ? fill_tagged(stage, weights, each, 1) : stage.fill({stage.main}, each);
    CHECK((figures_of(stage).host_bytes != 0) == (each == 40 * MiB));
    stage.machine.wait(stage.side, stage.main);
    stage.machine.keep_busy(stage.side, 1000);
    stage.machine.expect(stage.side, tensors[2], each, 1);
    stage.machine.wait(stage.main, stage.side);
    for (void* one : tensors) stage.free(one);
  }
  CHECK(figures_of(stage).peak_reserved_bytes <= 104 * MiB);
  CHECK(stage.machine.count().host_page_bytes != 0);
  stage.engine.empty_cache(no_private_pool);
  CHECK(stage.machine.count().host_page_bytes == 0);
}

TEST_CASE("a pool that was offered for shortages serves before the host does") {
  torch_stage stage;
  stage.pools.set_max_pool_size(100 * MiB);
  stage.pools.set_overflow_size(64 * MiB);
  stage.device().pools().retain(mem_pool, nullptr);
  stage.use(mem_pool, [&] { stage.free(stage.fill({stage.main}, 80 * MiB)); });
  stage.device().pools().offer_in_shortages(mem_pool, true);
  stage.fill({stage.main}, 60 * MiB);
  CHECK(figures_of(stage).host_bytes == 0);
  stage.fill({stage.main}, 60 * MiB);
  CHECK(figures_of(stage).host_bytes == 40 * MiB);
  stage.device().pools().release(mem_pool);
}

TEST_CASE("a tensor that overflows keeps its tag, and comes to the device at that tag's wake") {
  torch_stage stage;
  stage.pools.set_max_pool_size(64 * MiB);
  stage.pools.set_overflow_size(64 * MiB);
  void* const first = fill_tagged(stage, weights, 40 * MiB, 1);
  void* const second = fill_tagged(stage, weights, 40 * MiB, 2);
  CHECK((figures_of(stage).host_bytes == 16 * MiB && figures_of(stage).reserved_bytes == 64 * MiB));
  stage.engine.sleep({&weights}, contents::keep);
  CHECK((figures_of(stage).host_bytes == 80 * MiB && stage.machine.count().page_bytes == 0));
  stage.engine.sleep({nullptr}, contents::discard);
  stage.engine.wake({}, backups::release);
  stage.machine.expect(stage.main, second, 40 * MiB, 2);

  stage.free(first);
  stage.engine.empty_cache(no_private_pool);
  stage.machine.keep_busy(stage.main, 1000);
  stage.machine.write(stage.main, second, 40 * MiB, 3);
  stage.engine.wake({&weights}, backups::release);
  CHECK((figures_of(stage).host_bytes == 0 && figures_of(stage).reserved_bytes == 40 * MiB));
  CHECK((stage.machine.count().host_page_bytes == 0 && figures_of(stage).peak_reserved_bytes == 64 * MiB));
  stage.machine.expect(stage.main, second, 40 * MiB, 3);
  stage.fill({stage.main}, 24 * MiB);
  CHECK(figures_of(stage).host_bytes == 0);
}

TEST_CASE("a graph's pool overflows, and reuses that memory in its capture") {
  torch_stage stage;
  stage.pools.set_max_pool_size(64 * MiB);
  stage.pools.set_overflow_size(32 * MiB);
  CUgraph graph = stage.capture(stage.side, graph_pool, [&] {
    for (int step = 0; step < 5; ++step) stage.free(stage.fill({stage.side}, 80 * MiB));
  });
  CHECK(stage.machine.count().host_page_bytes == 16 * MiB);
  stage.engine.empty_cache(no_private_pool);
  stage.machine.launch(graph, stage.main);
  stage.destroy(graph, graph_pool);
}

TEST_CASE("what has no tag takes turns with a tag under a limit too") {
  torch_stage stage;
  stage.pools.set_max_pool_size(100 * MiB);
  void* const untagged = stage.fill({stage.main}, 80 * MiB, 1);
  stage.engine.sleep({}, contents::keep);
  fill_tagged(stage, weights, 80 * MiB, 2);
  CHECK_THROWS_AS(fill_tagged(stage, weights, 40 * MiB, 2), out_of_memory);
  CHECK_THROWS_SAYING(stage.engine.wake({nullptr}, backups::release), out_of_memory, "has room for 20.0 MiB");
  stage.engine.sleep({&weights}, contents::keep);
  stage.engine.wake({nullptr}, backups::release);
  stage.machine.expect(stage.main, untagged, 80 * MiB, 1);
}

TEST_CASE("two threads' default streams do not share a tag's free memory") {
  torch_stage stage;
  const auto array = [&] {
    return stage.device().allocate_tagged(&weights, CU_STREAM_PER_THREAD, 8 * MiB, overflow::allowed);
  };
  void* const first = array();
  std::promise<void> has_allocated, may_go_on;
  void *second = nullptr, *third = nullptr;
  std::thread other{[&] {
    stage.machine.set_device(0);
    second = array();
    has_allocated.set_value();
    may_go_on.get_future().wait();
    stage.machine.write(CU_STREAM_PER_THREAD, third = array(), 8 * MiB, 2);
  }};
  has_allocated.get_future().wait();
  stage.machine.write(CU_STREAM_PER_THREAD, first, 8 * MiB, 1);
  stage.engine.free(first, {});
  may_go_on.set_value();
  other.join();
  CHECK(third != first);
  for (void* left : {second, third}) stage.engine.free(left, {});
}
