// Programs that free a tensor while another stream uses it, and order their streams late or never.
#include <core/settings.hpp>
#include <future>

#include "stage.hpp"

using namespace cupool;
using namespace cupool::test;

namespace {

/// Has `reader` read a new tensor of `own` for a long time, and frees that without a word.
void free_while_read(torch_stage& stage, torch_stream own, CUstream reader, std::size_t bytes) {
  void* const block = stage.fill(own, bytes);
  stage.machine.synchronize_all();
  stage.machine.keep_busy(reader, 1'000'000);
  stage.machine.expect(reader, block, bytes, 1);
  stage.free(block);
  stage.machine.advance(10);
}

std::uint64_t context_fences(torch_stage& stage) { return stage.machine.calls("cuCtxRecordEvent"); }

}  // namespace

TEST_CASE("a freed tensor that a second stream still reads goes to no third") {
  const scoped_setting backing{"CUPOOL_BACKING", GENERATE("pages", "plain", "driver_pool")};
  const scoped_setting cache{"CUPOOL_CACHE", GENERATE("1", "0")};
  const std::size_t bytes = GENERATE(4 * KiB, 64 * MiB);
  torch_stage stage;
  CUstream third = stage.machine.create_stream();
  // Whatever its stream does that could not get the block on PyTorch's allocator is no sign of order.
  free_while_read(stage, {stage.main}, stage.side, bytes);
  if (!is_small(bytes)) stage.fill({stage.main}, KiB, 3);
  stage.machine.advance(10);
  for (int tensor = 0; tensor < 4; ++tensor) stage.fill({third}, bytes, 2);
  CHECK(stage.machine.take_violations().empty());
}

TEST_CASE("a stream's small and large tensors do not get each other's memory while another stream reads it") {
  torch_stage stage;
  const bool frees_large = GENERATE(true, false);
  stage.pools.set_max_pool_size(GENERATE(0, 66) * MiB);
  std::vector<void*> blocks(frees_large ? 1 : 64);
  const std::size_t bytes = 64 * MiB / blocks.size();
  for (void*& block : blocks) block = stage.fill({stage.main}, bytes);
  stage.machine.synchronize_all();
  stage.machine.keep_busy(stage.side, 1'000'000);
  for (void* block : blocks) stage.machine.expect(stage.side, block, bytes, 1), stage.free(block);
  for (int tensor = 0; tensor < (frees_large ? 60 : 1); ++tensor)
    stage.fill({stage.main}, frees_large ? MiB : 60 * MiB, 2);
  CHECK(stage.machine.take_violations().empty());
}

TEST_CASE("the old address of a freed tensor's pages stays mapped while another stream reads it") {
  torch_stage stage;
  std::array<void*, 8> blocks{};
  for (void*& block : blocks) block = stage.fill({stage.main}, 32 * MiB);
  stage.machine.synchronize_all();
  stage.machine.keep_busy(stage.side, 1'000'000);
  for (const int freed : {0, 2, 4, 6})
    stage.machine.expect(stage.side, blocks[freed], 32 * MiB, 1), stage.free(blocks[freed]);
  void* const moved = stage.allocate({stage.main}, 120 * MiB);
  REQUIRE(stage.reserved() < 280 * MiB);
  stage.machine.advance(10);
  stage.allocate({stage.main}, 64 * MiB);
  stage.machine.wait(stage.main, stage.side);
  stage.machine.write(stage.main, moved, 120 * MiB, 2);
  CHECK(stage.machine.take_violations().empty());
}

TEST_CASE("a tensor whose stream has gone waits for a second stream too, and then comes back") {
  torch_stage stage;
  CUstream doomed = stage.machine.create_stream();
  void* const block = stage.fill(stage.foreign(doomed), 64 * MiB);
  stage.machine.synchronize_all();
  stage.machine.destroy_stream(doomed);
  const torch_stream successor = stage.foreign(stage.machine.create_stream());
  stage.free(stage.fill(successor, KiB));
  stage.machine.keep_busy(stage.side, 1'000'000);
  stage.machine.expect(stage.side, block, 64 * MiB, 1);
  stage.free(block);
  stage.fill(successor, 64 * MiB, 2);
  stage.machine.synchronize_all();
  stage.fill({stage.main}, 64 * MiB, 2);
  CHECK(stage.reserved() < 140 * MiB);
}

TEST_CASE("a freed tensor waits for another GPU's stream too") {
  torch_stage stage{with_gpus(2)};
  stage.machine.set_device(1);
  CUstream far = stage.machine.create_stream();
  stage.allocate({far, 1}, KiB);
  stage.machine.set_device(0);
  free_while_read(stage, {stage.main}, far, 64 * MiB);
  stage.fill({stage.side}, 64 * MiB, 2);
  stage.machine.synchronize_all();
  stage.fill({stage.side}, 64 * MiB, 2);
  CHECK(stage.reserved() < 140 * MiB);
}

TEST_CASE("streams that take turns share their memory, with no wait for the device") {
  const scoped_setting backing{"CUPOOL_BACKING", GENERATE("pages", "plain", "driver_pool")};
  const std::size_t count = GENERATE(1, 512);
  torch_stage stage;
  CUstream last = stage.main;
  for (int turn = 0; turn < 8; ++turn) {
    CUstream stream = stage.machine.create_stream();
    stage.machine.wait(stream, std::exchange(last, stream));
    std::vector<void*> blocks(count);
    for (void*& block : blocks) block = stage.fill({stream}, 256 * MiB / count);
    for (void* block : blocks) stage.free(block);
    stage.machine.synchronize(stream);
  }
  CHECK(stage.read().reserved_bytes.all.peak <= std::int64_t{330 * MiB});
  CHECK(stage.machine.calls("cuCtxSynchronize") == 0);
}

TEST_CASE("streams that take turns never wait, and share their memory if the GPU keeps up") {
  torch_stage stage;
  const bool keeps_up = GENERATE(true, false);
  for (int turn = 0; turn < 8; ++turn) {
    CUstream stream = turn % 2 == 0 ? stage.main : stage.side;
    stage.machine.wait(stream, turn % 2 == 0 ? stage.side : stage.main);
    void* const block = stage.fill({stream}, 256 * MiB);
    stage.machine.keep_busy(stream, 50);
    stage.free(block);
    CHECK(stage.machine.is_busy(stream));
    if (keeps_up) stage.machine.advance(50);
  }
  CHECK(stage.read().reserved_bytes.all.peak <= static_cast<std::int64_t>((keeps_up ? 300 : 512) * MiB));
}

TEST_CASE("a job on one stream records no context fence, and its frees no event") {
  torch_stage stage;
  for (int step = 0; step < 20; ++step) {
    void* const large = stage.fill({stage.main}, 256 * MiB);
    stage.free(stage.fill({stage.main}, KiB));
    stage.free(large);
  }
  CHECK(context_fences(stage) + stage.machine.calls("cuEventRecord") == 0);
}

TEST_CASE("neither a miss nor exhaustion breaks a capture that was announced, or is on a blocking stream") {
  torch_stage stage;
  const bool announced = GENERATE(true, false);
  stage.pools.set_max_pool_size(256 * MiB);
  void* const block = stage.fill({stage.main}, 100 * MiB);
  CUstream capturing = stage.machine.create_stream(/*blocking=*/!announced);
  announced ? stage.begin_capture(capturing, graph_pool) : stage.machine.begin_capture(capturing);
  stage.free(block);
  stage.fill({stage.side}, 100 * MiB);
  if (announced) CHECK_THROWS_AS(stage.allocate({stage.side}, 100 * MiB), out_of_memory);
  CUgraph graph = stage.machine.end_capture(capturing);
  REQUIRE(graph != nullptr);
  if (announced) stage.device().pools().end_route(graph_pool), stage.device().pools().release(graph_pool);
  stage.machine.destroy_graph(graph);
  stage.fill({stage.side}, 100 * MiB);
}

TEST_CASE("the cache itself neither fences nor waits for a context during an announced capture") {
  torch_stage stage;
  stage.pools.set_max_pool_size(256 * MiB);
  stage.free(stage.fill({stage.main}, 200 * MiB));
  const detail::announced_capture capture;
  CHECK_THROWS_AS(stage.allocate({stage.side}, 100 * MiB), out_of_memory);
  stage.device().pool().pool().trim_to(0);
  CHECK(context_fences(stage) + stage.machine.calls("cuCtxSynchronize") == 0);
}

TEST_CASE("during a capture, a free touches no stream") {
  torch_stage stage;
  stage.device().pools().retain(mem_pool, nullptr);
  std::vector<void*> blocks{stage.fill({stage.side}, 64 * MiB), stage.fill({stage.main}, KiB)};
  stage.use(mem_pool, [&] { blocks.push_back(stage.fill({stage.main}, KiB)); });
  for (void* block : blocks) stage.engine.record_stream(block, {stage.side});
  void* const pinned = stage.engine.allocate_pinned({KiB}).pointer;
  stage.engine.record_pinned(pinned, {stage.side});
  const auto touches = [&] {
    return stage.machine.calls("cuEventRecord") + stage.machine.calls("cuStreamGetId") +
           stage.machine.calls("cuStreamGetCaptureInfo_v3");
  };

  stage.begin_route_of_capture(stage.side,
                               graph_pool);  // Its thread may begin the capture at any moment now.
  const std::uint64_t before = touches();
  std::thread{[&] {
    stage.machine.set_device(0);
    for (void* block : blocks) stage.free(block);
    stage.engine.free_pinned(pinned, {});
  }}.join();
  CHECK(touches() == before);

  stage.device().pools().end_route(graph_pool);
  stage.device().pools().release(graph_pool);
  stage.read();
  stage.machine.synchronize_all();
  CHECK(stage.read().active_blocks.all.current == 0);
  CHECK(stage.engine.pinned_books().at(0)->read_figures().active_blocks.all.current == 0);
  stage.device().pools().release(mem_pool);
}

TEST_CASE("a capture waits for a free that is touching a stream") {
  torch_stage stage;
  void* const block = stage.fill({stage.main}, KiB);
  stage.engine.record_stream(block, {stage.side});
  std::future<void> announced;
  bool overtook = false;
  stage.machine.before_blocking_calls([&, freeing = std::this_thread::get_id()] {
    if (std::this_thread::get_id() != freeing || announced.valid()) return;
    announced = std::async(std::launch::async, [] { const detail::announced_capture capture; });
    overtook = announced.wait_for(std::chrono::milliseconds{50}) == std::future_status::ready;
  });
  stage.free(block);
  stage.machine.before_blocking_calls({});
  REQUIRE(announced.valid());
  announced.get();
  CHECK_FALSE(overtook);
}
