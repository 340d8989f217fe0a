// What checks find, and what a report says.
#include <core/checked_stage.hpp>
#include <core/settings.hpp>
#include <cupool/runtime.hpp>

using namespace cupool;
using namespace cupool::test;

namespace {

[[gnu::noinline]] void* allocate_for_a_query(const subject& pool, CUstream stream, std::size_t bytes) {
  return pool.allocate(stream, bytes);
}

[[gnu::noinline]] void end_the_query(const subject& pool, CUstream stream, void* block) {
  pool.free(stream, block);
}

/// The simulated driver sees the bug too.
void forget_races(rig& machine) { static_cast<void>(machine.faults()); }

}  // namespace

TEST_CASE("one byte before a block or past its exact size is found, by its free and by check") {
  const expected_faults faults;
  checked_rig machine;
  FOR_EVERY_POOL();
  const subject pool{which, with_checks()};
  CUstream stream = machine.stream();
  const bool has_front = which.cache || !pool.is_plain();
  for (const std::size_t bytes : {std::size_t{1}, std::size_t{1001}, 64 * KiB, 3 * MiB + 7}) {
    for (const std::ptrdiff_t offset :
         {std::ptrdiff_t{-1}, std::ptrdiff_t{-512}, static_cast<std::ptrdiff_t>(bytes),
          static_cast<std::ptrdiff_t>(bytes) + 511}) {
      if (offset < 0 && !has_front) continue;
      for (const bool frees : {false, true}) {
        CAPTURE(bytes, offset, frees);
        void* const block = pool.allocate(stream, bytes);
        machine.write(stream, block, bytes, 1);
        machine.write(stream, byte_at(block, offset), 1, poison);
        if (frees) pool.free(stream, block);
        const memory_fault fault = faults.found_by_check(pool);
        CHECK(fault.kind == (offset < 0 ? fault_kind::write_before_start : fault_kind::write_past_end));
        CHECK(std::tuple{fault.pointer, fault.bytes, fault.offset} == std::tuple{block, bytes, offset});
        CHECK(fault.free_stack.empty() == !frees);
        if (!frees) pool.free(stream, block);
        CHECK(pool.pool().check());
      }
    }
  }
}

TEST_CASE("an overrun is reported by a later call, with no check") {
  const expected_faults faults;
  checked_rig machine;
  const subject pool{{kind::device, true}, with_checks()};
  CUstream stream = machine.stream();
  void* const block = pool.allocate(stream, 100);
  machine.busy(stream, 10);
  machine.write(stream, block, 104, 0);
  pool.free(stream, block);
  machine.synchronize(stream);
  pool.free(stream, pool.allocate(stream, 100));
  CHECK(faults.only().offset == 100);
  CHECK_FALSE(pool.pool().check());
  CHECK(pool.pool().check());
}

TEST_CASE("new and freed memory has the poison") {
  const expected_faults faults;
  checked_rig machine;
  FOR_EVERY_POOL();
  const subject pool{which, with_checks()};
  CUstream stream = machine.stream();
  for (CUstream on : {stream, CUstream{cpu}}) {
    for (const std::size_t bytes : {std::size_t{3}, std::size_t{4099}, MiB}) {
      void* const block = pool.allocate(on, bytes);
      machine.expect(stream, block, bytes, poison);
      machine.write(stream, block, bytes, 1);
      if (on == cpu) machine.synchronize(stream);
      pool.free(on, block);
      machine.expect(stream, block, bytes, poison);
      machine.synchronize(stream);
    }
  }
}

TEST_CASE("a large block is sampled at both ends, unless every byte is asked for") {
  const expected_faults faults;
  checked_rig machine;
  const auto [by_property, by_variable] =
      GENERATE(table<bool, const char*>({{false, "1"}, {true, "0"}, {false, "all"}}));
  const scoped_setting setting{"CUPOOL_CHECKS", by_variable};
  memory_pool_properties properties;
  properties.check_every_byte = by_property;
  const subject pool{{kind::device, true}, properties};
  const bool has_all = by_property || std::string{by_variable} == "all";
  CUstream stream = machine.stream();
  constexpr std::ptrdiff_t bytes = 40 * MiB + 3, between_samples = 100 * KiB + 1;
  for (const std::ptrdiff_t offset : {std::ptrdiff_t{0}, bytes - 1, between_samples}) {
    void* const block = pool.allocate(stream, bytes);
    if (has_all) machine.expect(stream, block, bytes, poison);
    machine.write(stream, block, bytes, 1);
    pool.free(stream, block);
    machine.write(stream, byte_at(block, offset), 1, 2);
    if (has_all || offset != between_samples) CHECK(faults.found_by_check(pool).offset == offset);
    CHECK(pool.pool().check());
  }
}

TEST_CASE("a write after a free is found, whichever stream or call has freed the block") {
  const expected_faults faults;
  checked_rig machine;
  FOR_EVERY_POOL();
  const subject pool{which, with_checks()};
  CUstream owner = machine.stream(), other = machine.stream();
  for (CUstream freeing : {owner, other, CUstream{cpu}}) {
    CUstream writer = freeing != cpu ? freeing : owner;
    machine.busy(owner, 10);
    void* const block = pool.allocate(owner, 5000);
    machine.write(owner, block, 5000, 1);
    freeing != cpu ? machine.wait(freeing, owner) : machine.synchronize(owner);
    pool.free(freeing, block);
    machine.write(writer, byte_at(block, 1234), 3000, 7);
    const memory_fault fault = faults.found_by_check(pool);
    CHECK(std::tuple{fault.kind, fault.offset} == std::tuple{fault_kind::write_after_free, 1234});
    CHECK(std::tuple{fault.stream, fault.free_stream} == std::tuple{owner, freeing});
  }
}

TEST_CASE("a late write by a stream that nobody has waited for is found") {
  const expected_faults faults;
  checked_rig machine;
  const subject pool = cached_device_pool(with_checks());
  CUstream owner = machine.stream(), late = machine.stream();
  void* const block = pool.allocate(owner, MiB);
  machine.wait(late, owner);
  machine.block(late);
  pool.free(owner, block);
  machine.write(late, block, MiB, 1);
  void* const next = pool.allocate(owner, MiB);
  CHECK_FALSE(overlap(block, next, MiB));
  machine.synchronize(owner);
  machine.unblock();
  CHECK(faults.found_by_check(pool).kind == fault_kind::write_after_free);
  pool.free(owner, next);
  forget_races(machine);
}

TEST_CASE("a synchronous free of a block whose stream still writes to it is found") {
  const expected_faults faults;
  checked_rig machine;
  const subject pool = cached_device_pool(with_checks());
  CUstream stream = machine.stream();
  const bool has_begun = GENERATE(false, true);
  void* block = has_begun ? pool.allocate(stream, KiB) : nullptr;
  machine.synchronize(stream);
  machine.block(stream);
  if (!has_begun) block = pool.allocate(stream, KiB);
  pool.free(cpu, block);
  machine.write(stream, block, KiB, 1);
  machine.unblock();
  const memory_fault fault = faults.found_by_check(pool);
  CHECK(fault.kind == fault_kind::write_after_free);
  CHECK_THAT(fault.report(), Catch::Matchers::ContainsSubstring("A synchronous free does not wait"));
  forget_races(machine);
}

TEST_CASE("a block's pattern is checked before anyone gets it again") {
  const expected_faults faults;
  checked_rig machine;
  const scoped_setting small{"CUPOOL_QUARANTINE_SIZE", "8MiB"};
  const subject pool{{kind::device, true}, with_checks(capped_at(64 * MiB))};
  CUstream stream = machine.stream(), other = machine.stream();
  void* const block = pool.allocate(stream, 2 * MiB);
  pool.free(stream, block);
  machine.write(stream, block, 8, 1);
  SECTION("when its stream frees more") {
    for (int i = 0; i < 3; ++i) pool.free(stream, pool.allocate(stream, 2 * MiB));
  }
  machine.synchronize(stream);
  SECTION("when other streams fill the quarantine") {
    for (int i = 0; i < 8; ++i) {
      CUstream brief = machine.stream();
      pool.free(brief, pool.allocate(brief, 2 * MiB));
    }
  }
  SECTION("when a limit needs its room") { pool.free(other, pool.allocate(other, 63 * MiB)); }
  SECTION("at a trim") { pool.trim(); }
  CHECK(machine.faults() == nothing);
  pool.free(other, pool.allocate(other, 1));
  CHECK(faults.only().pointer == block);
}

TEST_CASE("a block that another stream was said to use is poisoned once that use has ended") {
  const expected_faults faults;
  checked_rig machine;
  const subject pool = cached_device_pool(with_checks());
  CUstream owner = machine.stream(), reader = machine.stream();
  void* const block = pool.allocate(owner, KiB);
  machine.wait(reader, owner);
  GENERATE(true, false) ? pool.record_use(block, reader) : pool.record_stream(block, reader);
  machine.busy(reader, 10);
  pool.free(owner, block);
  machine.synchronize(reader);
  pool.free(owner, pool.allocate(owner, KiB));
  machine.write(owner, block, 1, 1);
  CHECK(faults.found_by_check(pool).pointer == block);
}

TEST_CASE(
    "a report has the block's size, scope and stream, the offset, and both stacks with their functions") {
  const expected_faults faults;
  checked_rig machine;
  const subject pool{{kind::device, true}, with_checks()};
  const scoped_subject query{scoped_subject{pool, "tenant"}, "query 17"};
  CUstream stream = machine.stream();
  for (int turn = 0; turn < 2; ++turn) {  // The second stacks are from memory.
    void* const block = allocate_for_a_query(query, stream, 1000);
    end_the_query(query, stream, block);
    machine.write(stream, byte_at(block, 24), 8, 1);
    const memory_fault fault = faults.found_by_check(pool);
    CHECK(has_frame(fault.allocation_stack, "allocate_for_a_query"));
    CHECK(has_frame(fault.free_stack, "end_the_query"));
    CHECK_FALSE(has_frame(fault.allocation_stack, "end_the_query"));
    CHECK_FALSE(has_frame(fault.allocation_stack, "checker"));
    CHECK_THAT(fault.report(),
               Catch::Matchers::StartsWith("cupool: a write after the free of a block of 1000 bytes at " +
                                           detail::readable_address(block) +
                                           ", in scope tenant/query 17; the first bad byte is at offset 24\n"
                                           "  allocated on stream " +
                                           detail::readable_address(stream) + " by\n"));
  }
}

TEST_CASE("at a pool's end, live blocks are grouped by their stacks, and its last frees are checked") {
  const expected_faults faults;
  checked_rig machine;
  CUstream stream = machine.stream();
  {
    const subject pool{{kind::device, true}, with_checks()};
    void* const stale = pool.allocate(stream, 10);
    pool.free(stream, stale);
    machine.write(stream, stale, 1, 0);
    for (std::size_t bytes = 1; bytes <= 3; ++bytes)
      static_cast<void>(allocate_for_a_query(pool, stream, bytes));
    static_cast<void>(pool.allocate(cpu, 100));
    machine.synchronize(stream);
  }
  const std::vector<memory_fault> all = faults.take();
  REQUIRE(all.size() == 3);
  CHECK(all[0].kind == fault_kind::write_after_free);
  CHECK(std::tuple{all[1].kind, all[1].bytes, all[1].blocks} == std::tuple{fault_kind::leak, 100, 1});
  CHECK(std::tuple{all[2].kind, all[2].bytes, all[2].blocks} == std::tuple{fault_kind::leak, 6, 3});
  CHECK(has_frame(all[2].allocation_stack, "allocate_for_a_query"));
  CHECK_THAT(all[2].report(),
             Catch::Matchers::StartsWith("cupool: a leak of 6 bytes in 3 blocks, the first at"));
}

TEST_CASE("a pool that ends ahead of its stream reports that stream's overrun later") {
  const expected_faults faults;
  checked_rig machine;
  CUstream stream = machine.stream();
  {
    const subject pool{{kind::device, true}, with_checks()};
    void* const block = pool.allocate(stream, 10);
    machine.block(stream);
    machine.write(stream, block, 11, 0);
    pool.free(stream, block);
  }
  CHECK(machine.is_busy(stream));
  machine.unblock();
  finish_ending_pools();
  CHECK(faults.only().offset == 10);
}

TEST_CASE("a second free of a block in quarantine is refused") {
  const expected_faults faults;
  checked_rig machine;
  const recorded_invalid_frees invalid;
  const subject pool{{kind::device, true}, with_checks()};
  CUstream stream = machine.stream();
  void* const block = pool.allocate(stream, KiB);
  pool.free(stream, block);
  void* const next = pool.allocate(stream, KiB);
  for (void* wrong : {block, byte_at(next, -512), byte_at(next, 256)}) pool.free(stream, wrong);
  CHECK(invalid.pointers.size() == 3);
  CHECK_THROWS_AS(pool.record_use(block, stream), std::invalid_argument);
  CHECK(std::tuple{pool.pool().owns(block), pool.pool().owns(next)} == std::tuple{false, true});
  pool.free(stream, next);
}

TEST_CASE("a resized block keeps its data, and gets guards at its new end") {
  const expected_faults faults;
  checked_rig machine;
  const subject pool = cached_pool_on(backing::pages, with_checks(capped_at(128 * MiB)));
  CUstream stream = machine.stream();
  std::size_t bytes = 60 * MiB + 1;
  void* block = pool.allocate(stream, bytes);
  machine.write(stream, block, bytes + 1, 1);
  for (const std::size_t next : {100 * MiB + 3, 30 * MiB + 5}) {
    REQUIRE(pool.resize(stream, block, bytes, next));
    CHECK(faults.found_by_check(pool).offset == static_cast<std::ptrdiff_t>(bytes));
    machine.expect(stream, block, std::min(bytes, next), 1);
    if (next > bytes) machine.expect(stream, byte_at(block, static_cast<std::ptrdiff_t>(bytes)), KiB, poison);
    machine.write(stream, block, (bytes = next) + 1, 1);
  }
  CHECK(pool.statistics().live_bytes == 30 * MiB + 256);
  pool.free(stream, block);
  CHECK(faults.found_by_check(pool).offset == static_cast<std::ptrdiff_t>(bytes));
}

TEST_CASE("a sleep checks all blocks first, and they have guards again after the wake") {
  const expected_faults faults;
  checked_rig machine;
  const subject pool = cached_pool_on(backing::pages, with_checks());
  CUstream stream = machine.stream();
  void *const kept = pool.allocate(stream, 3 * MiB), *const dropped = pool.allocate(stream, KiB);
  pool.free(stream, pool.allocate(stream, 8 * MiB));
  machine.write(stream, kept, 3 * MiB + 1, 1);
  pool.pool().sleep(GENERATE(contents::keep, contents::discard));
  CHECK(faults.found_by_check(pool).pointer == kept);
  pool.free(stream, dropped);
  CHECK(pool.statistics().reserved_bytes == 0);
  pool.pool().wake();
  CHECK(pool.pool().check());
  machine.write(stream, byte_at(kept, -1), 1, 1);
  CHECK(faults.found_by_check(pool).offset == -1);
  pool.free(stream, kept);
}

TEST_CASE("the blocks of cupool::malloc start their allocations, and are checked") {
  const expected_faults faults;
  checked_rig machine;
  const subject pool{{kind::device, true}, with_checks()};
  const detail::pool_access access = pool.access();
  CUstream stream = machine.stream();
  void* const block = access.allocate_dedicated(1001);
  CHECK(pool.statistics().live_bytes == 1024);
  CHECK(pool.pool().snapshot().segments.at(0).address == block);
  machine.expect(stream, block, 1001, poison);
  machine.busy(stream, 10);
  machine.write(stream, block, 1002, 1);
  CHECK(access.free_dedicated_later(block));
  CHECK(faults.found_by_check(pool).offset == 1001);
  CHECK_FALSE(access.free_dedicated_later(block));
  machine.write(stream, block, 1, 1);
  CHECK(faults.found_by_check(pool).kind == fault_kind::write_after_free);
  CHECK(pool.drains());
}

TEST_CASE("CUPOOL_CHECKS switches checks on, and refuses what it does not know") {
  const expected_faults faults;
  checked_rig machine;
  for (const auto& [value, is_on] : {std::pair{"1", true}, {"0", false}, {"", false}}) {
    const scoped_setting setting{"CUPOOL_CHECKS", value};
    const subject pool{{kind::device, true}};
    CHECK((pool.access().checks() != nullptr) == is_on);
    CHECK(pool.pool().check());
  }
  const scoped_setting setting{"CUPOOL_CHECKS", "yes"};
  CHECK_THROWS_SAYING(device_memory_pool{}, std::invalid_argument,
                      "CUPOOL_CHECKS is \"yes\", but must be 0, 1 or all");
}
