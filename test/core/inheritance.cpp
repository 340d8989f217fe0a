// Memory that passes to a stream before it has finished, because the program has ordered that stream after
// it.
#include <core/steps.hpp>
#include <src/order/oracle.hpp>

using namespace cupool;
using namespace cupool::test;

namespace {

/// Far beyond any slack, so that a pool which could not reuse it would show that.
constexpr std::size_t lot = 256 * MiB;

/// A pool on runs, and a stream that is blocked for as long as the test lasts.
struct relay_stage {
  checked_rig gpu;
  const subject pool = cached_pool_on(GENERATE(backing::pages, backing::plain));
  CUstream first = gpu.stream(), second = gpu.stream(), third = gpu.stream();

  relay_stage() {
    if (detail::under_compute_sanitizer()) SKIP("the oracle is off under the tool");
  }

  void* written(CUstream stream, std::uint8_t value, std::size_t bytes = lot) {
    void* const block = pool.allocate(stream, bytes);
    gpu.write(stream, block, bytes, value);
    return block;
  }

  void check_and_free(CUstream stream, void* block, std::uint8_t value, std::size_t bytes = lot) {
    gpu.expect(stream, block, bytes, value);
    pool.free(stream, block);
  }

  /// Leaves a block to be checked and freed behind a kernel that waits for the CPU.
  void* leave_unfinished() {
    void* const block = written(first, 1);
    gpu.block(first);
    check_and_free(first, block, 1);
    return block;
  }

  /// Says whether a new block on `stream` has the memory of `earlier`.
  bool inherits(CUstream stream, const void* earlier) {
    void* const block = written(stream, 2);
    CHECK(gpu.is_busy(first));
    live_.emplace_back(stream, block);
    return overlap(block, earlier, lot);
  }

  void finish() {
    gpu.unblock();
    for (const auto& [stream, block] : live_) check_and_free(stream, block, 2);
    CHECK(gpu.faults() == nothing);
    CHECK(pool.drains());
  }

 private:
  std::vector<std::pair<CUstream, void*>> live_;
};

}  // namespace

TEST_CASE("the driver gives a token only to a stream that follows it, and makes none wait") {
  relay_stage all;
  auto& oracle = detail::process_wide<detail::order_oracle>();
  detail::service_context& service = all.pool.access().service();
  const std::uint64_t pool = oracle.enrol(service);
  const detail::stream_identity leaver = detail::identify(all.first), asker = detail::identify(all.second);
  const auto known = [&] {
    while (oracle.ask(asker)) continue;
    return oracle.followed(asker.id, pool, &all);
  };
  all.gpu.block(all.first);
  oracle.leave(leaver, {pool, &all, 5}, service);
  CHECK(known() == 0);
  CHECK(!all.gpu.is_busy(all.second));
  all.gpu.wait(all.second, all.first);
  oracle.leave(leaver, {pool, &all, 6}, service);
  CHECK(known() == 5);
  CHECK(oracle.followed(asker.id, pool + 1, &all) == 0);
  CHECK(oracle.followed(asker.id, pool, &pool) == 0);
  all.gpu.unblock();
}

TEST_CASE("a stream gets unfinished memory only if it follows the free") {
  relay_stage all;
  constexpr int not_at_all = 0, too_early = 1, directly = 2, through_another = 3;
  const int follows = GENERATE_COPY(not_at_all, too_early, directly, through_another);
  CAPTURE(follows);
  if (follows == too_early) {
    void* const lesser = all.written(all.first, 3, 8 * MiB);
    all.gpu.busy(all.first);
    all.check_and_free(all.first, lesser, 3, 8 * MiB);
    all.gpu.wait(all.second, all.first);
  }
  const void* const freed = all.leave_unfinished();
  if (follows == directly) all.gpu.wait(all.second, all.first);
  if (follows == through_another) all.gpu.wait(all.third, all.first), all.gpu.wait(all.second, all.third);
  CHECK(all.inherits(all.second, freed) == (follows >= directly));
  all.finish();
}

TEST_CASE("inherited memory still waits for its earlier work when it passes on") {
  relay_stage all;
  const void* const freed = all.leave_unfinished();
  all.gpu.wait(all.second, all.first);
  void* const unused = all.pool.allocate(all.second, lot);
  CHECK(unused == freed);
  all.pool.free(cpu, unused);
  CHECK(!all.inherits(all.third, freed));
  all.finish();
}

TEST_CASE("a new stream with an old handle follows nothing that the old one did") {
  relay_stage all;
  const void* const freed = all.leave_unfinished();
  all.gpu.wait(all.second, all.first);
  void* const part = all.pool.allocate(all.second, lot / 8);
  all.gpu.destroy(all.second);
  CUstream heir = all.gpu.stream();
  void* const other = all.written(heir, 4, lot / 2);
  for (const std::size_t offset : {std::size_t{0}, lot / 2})
    CHECK(!overlap(other, static_cast<const char*>(freed) + offset, lot / 2));
  all.check_and_free(heir, other, 4, lot / 2);
  all.pool.free(cpu, part);
  all.finish();
}

TEST_CASE("one free serves several streams that follow it") {
  relay_stage all;
  void* const whole = all.written(all.first, 1, 2 * lot);
  const std::size_t before = all.pool.statistics().reserved_bytes;
  all.gpu.block(all.first);
  all.check_and_free(all.first, whole, 1, 2 * lot);
  for (CUstream worker : {all.second, all.third}) all.gpu.wait(worker, all.first);
  CHECK(all.inherits(all.second, whole));
  CHECK(all.inherits(all.third, static_cast<char*>(whole) + lot));
  CHECK(all.pool.statistics().reserved_bytes == before);
  all.finish();
}

TEST_CASE("a block that another stream frees comes back only to a stream that follows that free") {
  relay_stage all;
  void* const block = all.written(all.second, 1);
  all.gpu.wait(all.first, all.second);
  all.gpu.block(all.first);
  all.check_and_free(all.first, block, 1);
  CUstream next = GENERATE(true, false) ? all.second : all.third;
  const bool follows = GENERATE(true, false);
  if (follows) all.gpu.wait(next, all.first);
  CHECK(all.inherits(next, block) == follows);
  all.finish();
}

TEST_CASE("the stream that frees another's block gets it only behind that block's earlier owner") {
  relay_stage all;
  const void* const freed = all.leave_unfinished();
  void* const unused = all.pool.allocate(all.first, lot);
  const bool follows = GENERATE(true, false);
  if (follows) all.gpu.wait(all.second, all.first);
  all.pool.free(all.second, unused);
  CHECK(all.inherits(all.second, freed) == follows);
  all.finish();
}

TEST_CASE("following one of a block's two users is not enough") {
  relay_stage all;
  void* const block = all.written(all.second, 1);
  all.gpu.wait(all.first, all.second);
  all.gpu.block(all.first);
  all.gpu.expect(all.first, block, lot, 1);
  all.pool.record_use(block, all.first);
  all.pool.free(all.second, block);
  all.gpu.wait(all.third, all.second);
  CHECK(!all.inherits(all.third, block));
  all.finish();
}

TEST_CASE("following a stream says nothing about its loose frees") {
  relay_stage all;
  void* const block = all.written(all.second, 1);
  void* const other = all.pool.allocate(all.second, 8 * MiB);
  all.gpu.wait(all.first, all.second);
  all.gpu.block(all.first);
  all.gpu.expect(all.first, block, lot, 1);
  all.gpu.busy(all.second);
  all.pool.access().deallocate_loosely(all.second, detail::identify(all.second).id, block, lot);
  all.pool.free(all.second, other);
  if (GENERATE(false, true)) all.gpu.synchronize(all.second);
  all.gpu.wait(all.third, all.second);
  CHECK(!all.inherits(all.third, block));
  all.finish();
}

TEST_CASE("a capture takes no unfinished memory, even if its stream follows that") {
  relay_stage all;
  const void* const freed = all.leave_unfinished();
  all.gpu.wait(all.second, all.first);
  all.gpu.begin_capture(all.second);
  void* const scratch = all.pool.allocate(all.second, lot);
  CHECK(!overlap(scratch, freed, lot));
  all.pool.free(all.second, scratch);
  const rig::graph definition = all.gpu.end_capture(all.second);
  all.gpu.unblock();
  all.gpu.destroy(definition);
}

TEST_CASE("tokens leave another stream's capture intact") {
  relay_stage all;
  const void* const freed = all.leave_unfinished();
  all.gpu.wait(all.second, all.first);
  all.gpu.begin_capture(all.third);
  void* const block = all.pool.allocate(all.second, lot);
  CHECK(block == freed);
  all.pool.free(all.second, block);
  const rig::graph definition = all.gpu.end_capture(all.third);
  REQUIRE(definition.handle != nullptr);
  all.gpu.unblock();
  all.gpu.destroy(definition);
}

TEST_CASE("what a stream follows in one pool says nothing about a later pool at the same address") {
  checked_rig gpu;
  CUstream first = gpu.stream(), second = gpu.stream();
  for (int round = 0; round < 12; ++round) {
    {
      const subject pool = cached_pool_on(backing::pages);
      const bool follows = round % 2 == 0;
      void* const block = pool.allocate(first, lot);
      write_late(gpu, first, block, lot);
      pool.free(first, block);
      if (follows) gpu.wait(second, first);
      void* const next = pool.allocate(second, lot);
      gpu.write(second, next, lot, 7);
      CHECK(gpu.faults() == nothing);
      gpu.expect(second, next, lot, 7);
      pool.free(second, next);
      CHECK(pool.drains());
    }
    finish_ending_pools();
  }
}
