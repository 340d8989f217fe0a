// MemPools.
#include "stage.hpp"

using namespace cupool;
using namespace cupool::test;

namespace {

class counting_source final : public segment_source {
 public:
  int outstanding = 0;
  bool is_full = false;

  void* allocate(std::size_t bytes) override {
    return is_full ? nullptr : (++outstanding, pointer_to(detail::allocate_on_device(bytes)));
  }
  void release(void* base) override { outstanding -= detail::try_free_on_device(address_of(base)) ? 1 : 0; }
};

}  // namespace

TEST_CASE("a MemPool gives its allocator back all that it took, and reports that one's exhaustion") {
  torch_stage stage;
  const auto source = std::make_shared<counting_source>();
  stage.device().pools().retain(mem_pool, source);
  std::vector<void*> blocks;
  stage.use(mem_pool, [&] {
    CHECK(stage.device().pools().references_to(mem_pool) == 2);
    for (const std::size_t size : {MiB, MiB, MiB, 4 * MiB, 4 * MiB, 31 * MiB})
      blocks.push_back(stage.fill({stage.main}, size));
    source->is_full = true;
    CHECK_THROWS_AS(stage.allocate({stage.main}, 64 * MiB), out_of_memory);
  });
  CHECK(source->outstanding == 4);
  CHECK(stage.device().snapshot(mem_pool).size() == 4);
  CHECK(stage.reserved() == (2 + 2 + 20 + 32) * MiB);
  for (void* block : blocks) stage.free(block);
  stage.engine.empty_cache(no_private_pool);
  CHECK(source->outstanding == 4);
  stage.device().pools().release(mem_pool);
  stage.engine.empty_cache(mem_pool);
  CHECK(source->outstanding == 0);
}

TEST_CASE("a MemPool serves a shortage only if it was offered") {
  torch_stage stage;
  stage.pools.set_max_pool_size(64 * MiB);
  stage.device().pools().retain(mem_pool, nullptr);
  void* inside = nullptr;
  stage.use(mem_pool, [&] { stage.free(inside = stage.allocate({stage.main}, 40 * MiB)); });
  CHECK_THROWS_AS(stage.allocate({stage.main}, 30 * MiB), out_of_memory);
  stage.device().pools().offer_in_shortages(mem_pool, true);
  CHECK(stage.allocate({stage.main}, 30 * MiB) == inside);
  stage.device().pools().release(mem_pool);
}

TEST_CASE("a MemPool's block waits for a recorded stream, and for a destroyed one whose handle is reused") {
  torch_stage stage;
  stage.device().pools().retain(mem_pool, nullptr);
  stage.use(mem_pool, [&] {
    void* const block = stage.fill({stage.main}, 16 * MiB);
    stage.machine.wait(stage.side, stage.main);
    stage.machine.keep_busy(stage.side, 1000);
    stage.machine.expect(stage.side, block, 16 * MiB, 1);
    stage.engine.record_stream(block, {stage.side});
    stage.free(block);
    CHECK(stage.fill({stage.main}, 16 * MiB, 2) != block);
    stage.machine.synchronize_all();
    CHECK(stage.fill({stage.main}, 16 * MiB, 3) == block);

    for (int turn = 0; turn < 2; ++turn) {
      CUstream brief = stage.machine.create_stream();
      stage.machine.keep_busy(brief, 1000);
      stage.free(stage.fill(stage.foreign(brief), 16 * MiB));
      stage.machine.destroy_stream(brief);
    }
  });
  stage.device().pools().release(mem_pool);
}
