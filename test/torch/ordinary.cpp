// Tensors outside private pools: their streams, their limit, and pinned ones.
#include <sys/wait.h>
#include <random>

#include "stage.hpp"

using namespace cupool;
using namespace cupool::test;

TEST_CASE("a tensor can be freed after its stream is destroyed, and its memory comes back") {
  torch_stage stage;
  CUstream doomed = stage.machine.create_stream();
  stage.machine.keep_busy(doomed, 1000);
  void* const block = stage.fill(stage.foreign(doomed), 8 * MiB);
  stage.machine.destroy_stream(doomed);
  stage.free(block);

  CUstream successor = stage.machine.create_stream();
  REQUIRE(successor == doomed);
  void* const other = stage.fill(stage.foreign(successor), 8 * MiB, 2);
  stage.machine.destroy_stream(successor);
  stage.free(other);
  stage.engine.empty_cache(no_private_pool);
  CHECK(stage.reserved() == 0);
}

TEST_CASE("a stream that is not PyTorch's reuses its own blocks at once, unless another has recorded them") {
  torch_stage stage;
  const torch_stream own = stage.foreign(stage.main);
  stage.machine.keep_busy(stage.main, 1000);
  void* const block = stage.fill(own, 8 * MiB);
  stage.free(block);
  CHECK(stage.fill(own, 8 * MiB, 2) == block);

  CUstream reader = stage.machine.create_stream();
  stage.engine.record_stream(block, stage.foreign(reader));
  stage.machine.wait(reader, stage.main);
  stage.machine.keep_busy(reader, 1000);
  stage.machine.expect(reader, block, 8 * MiB, 2);
  stage.free(block);
  stage.machine.destroy_stream(reader);
  CHECK(stage.fill(own, 8 * MiB, 3) != block);
}

TEST_CASE("a tensor that another stream has used last goes to its own at once, and to others later") {
  torch_stage stage;
  void* const block = stage.fill({stage.side}, 64 * MiB);
  stage.machine.wait(stage.main, stage.side);
  stage.machine.synchronize(stage.side);
  stage.machine.keep_busy(stage.main, 1'000'000);
  stage.machine.expect(stage.main, block, 64 * MiB, 1);
  stage.free(block);
  stage.machine.advance(10);
  CUstream third = stage.machine.create_stream();
  CHECK(stage.fill({third}, 64 * MiB, 2) != block);

  SECTION("its own stream gets it at once") {
    stage.machine.wait(stage.side, stage.main);
    CHECK(stage.fill({stage.side}, 64 * MiB, 3) == block);
  }
  SECTION("any stream gets it later") {
    stage.machine.synchronize_all();
    stage.free(stage.allocate({stage.main}, 2 * MiB));
    stage.machine.synchronize_all();
    stage.fill({third}, 64 * MiB, 3);
    CHECK(stage.reserved() < 160 * MiB);
  }
}

TEST_CASE("a recorded tensor also waits for a stream that was not recorded") {
  torch_stage stage;
  void* const block = stage.fill({stage.side}, 64 * MiB);
  CUstream third = stage.machine.create_stream();
  stage.engine.record_stream(block, {third});
  stage.machine.synchronize_all();
  stage.machine.keep_busy(stage.main, 1'000'000);
  stage.machine.expect(stage.main, block, 64 * MiB, 1);
  stage.free(block);
  stage.machine.advance(10);
  CHECK(stage.fill({third}, 64 * MiB, 2) != block);
}

TEST_CASE("a stream for each request does not make the pool grow beyond the requests that still run") {
  torch_stage stage;
  for (int request = 0; request < 500; ++request) {
    CUstream brief = stage.machine.create_stream();
    stage.machine.keep_busy(brief, 100);
    stage.free(stage.fill(stage.foreign(brief), 16 * MiB));
    stage.machine.destroy_stream(brief);
    stage.machine.advance(50);
  }
  CHECK(stage.read().reserved_bytes.all.peak <= std::int64_t{128 * MiB});
}

TEST_CASE("the default stream's hits ask for no id, and serve no other context's default stream") {
  torch_stage stage{with_gpus(2)};
  const auto churn = [&](std::uint32_t value) {
    void* const block = stage.allocate({}, 4 * MiB);
    stage.machine.write(CU_STREAM_LEGACY, block, 4 * MiB, value);
    stage.free(block);
  };
  for (int turn = 0; turn < 200; ++turn) churn(1);
  stage.machine.keep_busy(CU_STREAM_LEGACY, 1000);
  const std::uint64_t before = stage.machine.calls("cuStreamGetId");
  churn(2);
  CHECK(stage.machine.calls("cuStreamGetId") == before);

  CUcontext green = stage.machine.create_green_context();
  stage.machine.set_context(green);
  churn(3);
  stage.machine.set_device(0);
  stage.machine.synchronize_all();
  stage.machine.destroy_context(green);
}

TEST_CASE("empty_cache waits for a stream that uses a freed tensor without having said so") {
  torch_stage stage;
  void* const block = stage.fill({stage.main}, 8 * MiB);
  stage.machine.wait(stage.side, stage.main);
  stage.machine.keep_busy(stage.side, 1'000'000);
  stage.machine.expect(stage.side, block, 8 * MiB, 1);
  stage.free(block);
  stage.engine.empty_cache(no_private_pool);
  CHECK(stage.reserved() == 0);
}

TEST_CASE("empty_cache waits for that stream even if a neighbour keeps the tensor's memory in the pool") {
  torch_stage stage;
  void* const block = stage.fill({stage.main}, 512);
  stage.allocate({stage.main}, 512);
  stage.machine.wait(stage.side, stage.main);
  stage.machine.keep_busy(stage.side, 1'000'000);
  stage.machine.expect(stage.side, block, 512, 1);
  stage.free(block);
  stage.engine.empty_cache(no_private_pool);
  CHECK(!stage.machine.is_busy(stage.side));
}

TEST_CASE("a block that waits for a recorded stream is active but not allocated") {
  torch_stage stage;
  void* const block = stage.allocate({stage.main}, 3 * MiB + 1);
  stage.engine.record_stream(static_cast<char*>(block) + MiB, {stage.side});
  stage.machine.keep_busy(stage.side, 1000);
  stage.free(block);
  CHECK(stage.read().live_bytes.all.current == 0);
  CHECK(stage.read().active_bytes.large.current == 3 * MiB + 512);
  CHECK(stage.read().requested_bytes.all.current == 3 * MiB + 1);
  stage.machine.synchronize_all();
  CHECK(stage.read().active_blocks.all.current == 0);
}

TEST_CASE("the bytes that count as scraps are those that empty_cache cannot release") {
  torch_stage stage;
  std::array<void*, 8> blocks{};
  for (void*& block : blocks) block = stage.allocate({stage.main}, 5 * MiB);
  for (const int gap : {1, 2, 4, 7}) stage.free(blocks[gap]);
  const std::int64_t scraps = stage.read().scrap_bytes.all.current;
  stage.engine.empty_cache(no_private_pool);
  CHECK(scraps != 0);
  CHECK(stage.reserved() == 20 * MiB + scraps);
}

TEST_CASE("a limit can be lowered and raised, but not beyond max_pool_size") {
  torch_stage stage;
  stage.pools.set_max_pool_size(256 * MiB);
  stage.allocate({stage.main}, 32 * MiB);
  stage.free(stage.allocate({stage.main}, 200 * MiB));

  stage.device().set_limit(64 * MiB);
  CHECK(stage.reserved() <= 64 * MiB);
  CHECK(stage.device().largest_request() == 32 * MiB);
  CHECK_THROWS_SAYING(stage.allocate({stage.main}, 34 * MiB), out_of_memory, "is 64.0 MiB");
  stage.device().set_limit(16 * MiB);
  CHECK_THROWS_AS(stage.allocate({stage.main}, 512), out_of_memory);
  stage.pools.get(memory_kind::device, 0).pool().validate();

  stage.device().set_limit(SIZE_MAX);
  CHECK_THROWS_SAYING(stage.allocate({stage.main}, 226 * MiB), out_of_memory, "is 256.0 MiB");
  stage.allocate({stage.main}, 224 * MiB);
  CHECK(stage.read().failures == 3);
}

TEST_CASE("a free of what is no live block is refused") {
  torch_stage stage;
  void* const block = stage.allocate({stage.main}, 4096);
  CHECK_THROWS_SAYING(stage.engine.free(static_cast<char*>(block) + 512, {}), std::runtime_error,
                      "invalid pointer");
  stage.free(block);
  CHECK_THROWS_SAYING(stage.engine.free(block, {}), std::runtime_error, "invalid pointer");
}

TEST_CASE("large pinned tensors take little more than their size") {
  simulator::machine_description description;
  description.host_pages = false;
  torch_stage stage{description};
  const std::size_t size = GENERATE(33 * MiB, 65 * MiB);
  std::vector<void*> blocks;
  while (blocks.size() < 16) {
    blocks.push_back(stage.engine.allocate_pinned({size}).pointer);
    const std::size_t reserved = stage.engine.pinned_books().at(0)->read_figures().reserved_bytes.all.current;
    CHECK(reserved <= blocks.size() * (size + size / 20));
  }
  for (void* block : blocks) stage.engine.free_pinned(block, {});
}

TEST_CASE("pinned tensors of a page or more start at a page") {
  torch_stage stage;
  std::array<void*, 12> blocks{};
  std::size_t size = 4100;
  for (void*& block : blocks) block = stage.engine.allocate_pinned({size += size - 7}).pointer;
  for (void* block : blocks) {
    CHECK(address_of(block) % 4096 == 0);
    stage.engine.free_pinned(block, {});
  }
}

TEST_CASE("pinned tensors are on the node of their GPU") {
  simulator::machine_description description = with_gpus(2);
  description.numa_nodes = "0-1";
  description.gpus[1].numa_node = 1;
  torch_stage stage{description};
  for (const int device : {0, 1}) {
    void* const block = stage.engine.allocate_pinned({4096, {nullptr, device}}).pointer;
    CHECK(stage.machine.preferred_place(block) == device);
    stage.engine.free_pinned(block, {});
  }
}

TEST_CASE("a forked child can read a pinned tensor") {
  torch_stage stage;
  auto* const block = static_cast<volatile char*>(stage.engine.allocate_pinned({4096}).pointer);
  *block = 7;
  const pid_t child = fork();
  if (child == 0) _exit(signal(SIGSEGV, SIG_DFL) != SIG_ERR ? *block : 0);
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  CHECK((WIFEXITED(status) && WEXITSTATUS(status) == 7));
  stage.engine.free_pinned(const_cast<char*>(block), {});
}

TEST_CASE("a pinned tensor is not reused while a copy or a graph can read it") {
  torch_stage stage;
  const auto write_another = [&] {
    void* const other = stage.engine.allocate_pinned({2 * MiB}).pointer;
    stage.machine.write(nullptr, other, 2 * MiB, 2);
    stage.engine.free_pinned(other, {});
  };
  void* block = stage.engine.allocate_pinned({2 * MiB}).pointer;
  stage.machine.write(nullptr, block, 2 * MiB, 1);
  const auto copy = [&] {
    stage.machine.expect(stage.main, block, 2 * MiB, 1);
    CHECK(stage.engine.record_pinned(block, {stage.main}));
  };

  SECTION("a copy") {
    stage.machine.keep_busy(stage.main, 1000);
    copy();
    stage.engine.free_pinned(block, {});
    write_another();
  }
  SECTION("a graph, and the tensor outlives its capture") {
    CUgraph graph = stage.capture(stage.main, graph_pool, copy);
    stage.engine.free_pinned(block, {});
    stage.machine.synchronize_all();
    write_another();
    stage.machine.launch(graph, stage.side);
    stage.destroy(graph, graph_pool);
  }
  SECTION("a graph whose kernel uses a tensor from its capture") {
    stage.engine.free_pinned(block, {});
    CUgraph graph = stage.capture(stage.main, graph_pool, [&] {
      block = stage.engine.allocate_pinned({2 * MiB, {stage.main}}).pointer;
      stage.machine.write(stage.main, block, 2 * MiB, 1);
      stage.engine.free_pinned(block, {});
    });
    stage.machine.launch(graph, stage.side);
    write_another();
    stage.destroy(graph, graph_pool);
  }
  stage.machine.synchronize_all();
  CHECK_FALSE(stage.engine.record_pinned(&stage, {stage.main}));
}

TEST_CASE("streams that take turns with large blocks need the memory of two turns") {
  torch_stage stage;
  for (int turn = 0; turn < 12; ++turn) {
    CUstream stream = stage.machine.create_stream();
    stage.machine.keep_busy(stream, 25);
    stage.free(stage.fill({stream}, 1024 * MiB));
    stage.machine.synchronize(stream);
  }
  CHECK(stage.read().reserved_bytes.all.peak <= std::int64_t{2100 * MiB});
}

TEST_CASE("after any mix of sizes, the scraps are what empty_cache leaves") {
  torch_stage stage;
  std::mt19937 random{GENERATE(range(0U, 20U))};
  std::vector<void*> live(40);
  for (int step = 0; step < 400; ++step) {
    void*& block = live[random() % live.size()];
    if (block != nullptr) stage.free(block);
    block = stage.allocate({stage.main}, 1 + random() % (std::size_t{1} << random() % 26));
    if (random() % 4 == 0) stage.read();  // Each reading counts only what has changed since the last.
    if (random() % 100 == 0) stage.engine.empty_cache(no_private_pool);
  }
  const figures before = stage.read();
  stage.engine.empty_cache(no_private_pool);
  CHECK(stage.read().reserved_bytes.all.current ==
        before.active_bytes.all.current + before.scrap_bytes.all.current);
  for (void* block : live) stage.free(block);
}
