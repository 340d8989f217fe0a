// Checks under the frameworks' rules for frees.
#include <core/checked_stage.hpp>
#include <core/settings.hpp>

#include "stage.hpp"

using namespace cupool;
using namespace cupool::test;

namespace {

struct checked_torch : expected_faults, torch_stage {
  checked_torch() { pools.require_checks(/*every_byte=*/false); }

  std::vector<memory_fault> check() {
    std::vector<memory_fault> found;
    for (detail::checker* checks : device().pool().checkers()) {
      for (memory_fault& one : checks->examine()) found.push_back(std::move(one));
    }
    CHECK(take().size() == found.size());
    return found;
  }

  /// Of the one fault that a check finds.
  std::pair<fault_kind, std::ptrdiff_t> fault() {
    const std::vector<memory_fault> found = check();
    REQUIRE(found.size() == 1);
    return {found[0].kind, found[0].offset};
  }
};

/// The tensors that are allocated while it lives have a tag, if it was told so.
struct tagged_if {
  static inline const std::string name = "weights";

  explicit tagged_if(bool is_tagged) { own_tagging.tag = is_tagged ? &name : nullptr; }
  ~tagged_if() { own_tagging.tag = nullptr; }
};

}  // namespace

TEST_CASE("a tensor's guard lies at its exact size, in the cache and in a region") {
  checked_torch stage;
  const tagged_if tagging{GENERATE(false, true)};
  void* const tensor = stage.allocate({stage.main}, 1001);
  CHECK(address_of(tensor) % 512 == 0);
  stage.machine.expect(stage.main, tensor, 1001, poison);
  stage.machine.write(stage.main, tensor, 1002, 1);
  stage.free(tensor);
  CHECK(stage.read().live_bytes.all.current == 0);
  SECTION("and is checked in quarantine") {}
  SECTION("and is checked when the cache is emptied") {
    stage.engine.empty_cache(no_private_pool);
    CHECK(stage.reserved() == 0);
  }
  CHECK(stage.fault() == std::pair{fault_kind::write_past_end, std::ptrdiff_t{1001}});
}

TEST_CASE("while a job has only the default stream, a free poisons its tensor at once") {
  checked_torch stage;
  const tagged_if tagging{GENERATE(false, true)};
  void* const tensor = stage.allocate({}, KiB);
  stage.machine.write(CU_STREAM_LEGACY, tensor, KiB, 1);
  const bool has_others = GENERATE(false, true);
  if (has_others) detail::expect_other_streams();
  stage.free(tensor);
  stage.machine.expect(CU_STREAM_LEGACY, tensor, KiB, has_others ? 1 : poison);
}

TEST_CASE("a freed tensor is poisoned by its stream's next allocation of its size, and by no other call") {
  checked_torch stage;
  const tagged_if tagging{GENERATE(false, true)};
  void* const tensor = stage.fill({stage.main}, KiB, 1);
  const detail::pool_access& pool = stage.device().pool().pool();
  void* const buffer = pool.allocate(stage.main, KiB);
  stage.free(tensor);
  pool.deallocate(stage.main, buffer, KiB);
  stage.free(stage.allocate({stage.main}, 2 * MiB));
  stage.free(stage.allocate({stage.side}, KiB));
  CHECK(stage.check().empty());
  stage.machine.expect(stage.side, tensor, KiB, 1);
  stage.machine.wait(stage.main, stage.side);
  CHECK(stage.allocate({stage.main}, KiB) != tensor);
  stage.machine.synchronize_all();
  stage.machine.write(stage.side, byte_at(tensor, 8), 8, 2);
  CHECK(stage.fault() == std::pair{fault_kind::write_after_free, std::ptrdiff_t{8}});
}

TEST_CASE("checks leave alone what a graph may still use") {
  checked_torch stage;
  const tagged_if tagging{GENERATE(false, true)};
  void* const scratch = stage.fill({stage.main}, KiB, 1);
  CUgraph graph =
      stage.capture(stage.main, graph_pool, [&] { stage.machine.write(stage.main, scratch, KiB, 5); });
  stage.free(scratch);
  stage.free(stage.fill({stage.main}, 100 * KiB, 2));
  stage.free(stage.fill({stage.main}, 100, 2));
  stage.machine.launch(graph, stage.main);
  CHECK(stage.check().empty());
  stage.destroy(graph, graph_pool);
}

TEST_CASE("a region's tensors are not touched while it sleeps, and have guards again afterwards") {
  checked_torch stage;
  void* const ordinary = stage.fill({stage.main}, KiB);
  const tagged_if tagging{true};
  void *const weights = stage.fill({stage.main}, 3 * MiB), *const dropped = stage.fill({stage.main}, KiB);
  stage.free(stage.fill({stage.main}, KiB));
  stage.engine.sleep({&tagged_if::name}, contents::discard);
  stage.free(dropped);
  stage.machine.write(stage.main, ordinary, KiB + 1, 1);
  CHECK(stage.fault().second == KiB);
  stage.engine.wake({}, backups::release);
  CHECK(stage.check().empty());
  stage.machine.write(stage.main, byte_at(weights, -4), 4, 1);
  CHECK(stage.fault().second == -4);
}

TEST_CASE("tensors that were freed at once leave the quarantine at the next allocation") {
  checked_torch stage;
  for (int turn = 0; turn < 3; ++turn) {
    std::vector<void*> tensors(40);
    for (void*& tensor : tensors) tensor = stage.fill({stage.main}, 100 * MiB);
    for (void* tensor : tensors) stage.free(tensor);
  }
  CHECK(static_cast<std::size_t>(stage.read().reserved_bytes.all.peak) <= 4800 * MiB);
}

TEST_CASE("checks cannot be switched on after the first allocation") {
  torch_stage stage;
  stage.allocate({stage.main}, KiB);
  CHECK_THROWS_SAYING(stage.pools.require_checks(/*every_byte=*/false), std::runtime_error, "too late");
}

TEST_CASE("streams that take turns share what has left the quarantine") {
  checked_torch stage;
  for (int turn = 0; turn < 12; ++turn) {
    CUstream stream = stage.machine.create_stream();
    stage.free(stage.fill({stream}, 1024 * MiB));
    stage.machine.synchronize(stream);
  }
  CHECK(stage.reserved() <= 3200 * MiB);
}

TEST_CASE("a capture can have the memory that was in quarantine before it") {
  checked_torch stage;
  stage.pools.set_max_pool_size(256 * MiB);
  stage.free(stage.fill({stage.main}, 200 * MiB));
  stage.machine.synchronize_all();
  stage.destroy(
      stage.capture(stage.main, graph_pool, [&] { stage.free(stage.fill({stage.main}, 200 * MiB)); }),
      graph_pool);
}
