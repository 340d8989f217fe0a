// What other libraries expect of a tensor's memory.
#include <core/settings.hpp>
#include <src/pool/environment.hpp>

#include "stage.hpp"

using namespace cupool;
using namespace cupool::test;

namespace {

/// Cuts its segments from one allocation, from the bottom up or from the top down.
struct directed_source final : segment_source {
  static constexpr std::size_t step = 20 * MiB, count = 8;

  const std::uintptr_t base = detail::allocate_on_device(step * count);
  bool descends = false;
  std::size_t given = 0;
  std::vector<std::size_t> returned;

  ~directed_source() override { detail::try_free_on_device(base); }
  [[nodiscard]] std::size_t number_of(const void* pointer) const {
    const std::size_t place = (address_of(pointer) - base) / step;
    return descends ? count - 1 - place : place;
  }
  void* allocate(std::size_t /*bytes*/) override {
    return pointer_to(base + step * (descends ? count - ++given : given++));
  }
  void release(void* segment) override { returned.push_back(number_of(segment)); }
};

bool is_fixed(torch_stage& stage, void* block) {
  return stage.device().pool().books().find_segment(address_of(block)).second.fixed;
}

}  // namespace

TEST_CASE(
    "a MemPool reuses and releases its segments in the order of their making, whatever their addresses") {
  torch_stage stage;
  const auto source = std::make_shared<directed_source>();
  source->descends = GENERATE(false, true);
  stage.device().pools().retain(mem_pool, source);
  stage.use(mem_pool, [&] {
    std::array<void*, 4> blocks{};
    for (int round = 0; round < 2; ++round) {
      for (std::size_t i = 0; i < blocks.size(); ++i)
        CHECK(source->number_of(blocks[i] = stage.allocate({stage.main}, 20 * MiB)) == i);
      for (void* block : blocks) stage.free(block);
    }
  });
  stage.device().pools().release(mem_pool);
  stage.engine.empty_cache(no_private_pool);
  CHECK(source->returned == std::vector<std::size_t>{0, 1, 2, 3});
}

TEST_CASE(
    "a tensor that must be fixed gets cudaMalloc's memory, also in a graph's pool that has free pages") {
  torch_stage stage;
  const auto check_both = [&] {
    void* const on_pages = stage.allocate({stage.main}, 32 * MiB);
    CHECK_FALSE(is_fixed(stage, on_pages));
    stage.free(on_pages);
    void* const fixed =
        stage.device().allocate({32 * MiB, {stage.main}, {}, nullptr, /*fixed=*/true}).pointer;
    CHECK(fixed == stage.runtime->given.back());
    stage.engine.free(fixed, {});
  };
  check_both();
  stage.destroy(stage.capture(stage.main, graph_pool, check_both), graph_pool);
  stage.engine.empty_cache(no_private_pool);
  CHECK(stage.runtime->returned.size() == 2);
}

TEST_CASE("in a job of several ranks, only the graphs' tensors are fixed") {
  torch_stage stage;
  stage.engine.fix_graph_memory();
  CHECK_FALSE(is_fixed(stage, stage.allocate({stage.main}, 8 * MiB)));
  const auto work = [&] { CHECK(is_fixed(stage, stage.allocate({stage.main}, 8 * MiB))); };
  stage.destroy(stage.capture(stage.main, graph_pool, work), graph_pool);
}

TEST_CASE("pages can be exported only under PyTorch, and only if UCX can be kept from doing so") {
  using row = std::tuple<const char*, const char*, bool>;
  const auto [before, after, exportable] =
      GENERATE(row{"", "^cuda_ipc", true}, row{"all", "^cuda_ipc", true}, row{"^tcp", "^tcp,cuda_ipc", true},
               row{"^cuda", "^cuda", true}, row{"rc,cuda_copy", "rc,cuda_copy", true},
               row{"rc,cuda", "rc,cuda", false}, row{"cuda_ipc,sm", "cuda_ipc,sm", false});
  const scoped_setting transports{"UCX_TLS", before};
  torch_stage stage;
  {
    pool_table without_pytorch;
    CHECK_FALSE(without_pytorch.get(memory_kind::device, 0).pool().pages()->is_shareable());
  }
  CHECK(detail::environment_setting("UCX_TLS") == before);
  void* const block = stage.allocate({stage.main}, 8 * MiB);
  CHECK(stage.device().pool().pool().pages()->is_shareable() == exportable);
  CHECK(is_fixed(stage, block) == !exportable);
  CHECK(detail::environment_setting("UCX_TLS") == after);
}

TEST_CASE("a refused grant to another GPU fails no allocation") {
  torch_stage stage{with_gpus(2)};
  stage.allocate({stage.main}, 8 * MiB);
  stage.machine.set_device(1);
  CUstream far = stage.machine.create_stream();
  SECTION("when a second GPU is first used") {
    stage.machine.fail("cuMemSetAccess", CUDA_ERROR_TOO_MANY_PEERS);
    CHECK(stage.allocate({far, 1}, 8 * MiB) != nullptr);
  }
  SECTION("when that is to reach a graph's pool too") {
    stage.machine.set_device(0);
    stage.use(graph_pool, [&] { stage.allocate({stage.main}, 8 * MiB); });
    const auto of_the_cache = static_cast<int>(stage.machine.count().mappings) - 1;
    stage.machine.fail("cuMemSetAccess", CUDA_ERROR_TOO_MANY_PEERS, 1, of_the_cache);
    CHECK(stage.allocate({far, 1}, 8 * MiB) != nullptr);
    stage.use({2, 0}, [&] { CHECK(stage.allocate({stage.main}, 8 * MiB) != nullptr); });
  }
  CHECK(stage.machine.failed_symbols() == std::vector<std::string>{"cuMemSetAccess"});
  stage.machine.set_device(0);
}
