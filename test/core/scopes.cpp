// Budgets inside a pool, and the reports that name them.
#include <algorithm>
#include <atomic>
#include <core/steps.hpp>
#include <src/scopes/scope_table.hpp>
#include <thread>

using namespace cupool;
using namespace cupool::test;
using Catch::Matchers::ContainsSubstring;

namespace {

out_of_memory refusal_of(const subject& from, CUstream stream, std::size_t bytes) {
  try {
    from.free(stream, from.allocate(stream, bytes));
  } catch (const out_of_memory& error) {
    return error;
  }
  throw std::logic_error{"the request was served"};
}

std::string label_in_snapshot(const subject& from) {
  void* const block = from.allocate(cpu, 1);
  const std::string label = from.pool().snapshot().outstanding().at(0).scope;
  from.free(cpu, block);
  return label;
}

}  // namespace

TEST_CASE("a scope counts its blocks, and those of the scopes inside it, on a miss and on a hit") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  const scoped_subject tenant{pool, "tenant"};
  CUstream stream = GENERATE(true, false) ? gpu.stream() : nullptr;
  void* const outside = pool.allocate(stream, KiB);
  void* const own = tenant.allocate(stream, 1);
  for (const std::size_t bytes : {KiB, KiB, KiB, 3 * MiB, 3 * MiB, 3 * MiB}) {
    const scoped_subject query{tenant, "query"};
    void* const block = query.allocate(stream, bytes, bytes == KiB ? 256 : 4 * KiB);
    CHECK(query.scope.live_bytes() == bytes);
    CHECK(tenant.scope.live_bytes() == bytes + 256);
    query.free(stream, block);
    CHECK((query.scope.live_bytes() == 0 && query.scope.peak_live_bytes() == bytes));
  }
  pool.free(stream, outside);
  CHECK(tenant.scope.live_bytes() == 256);
  tenant.free(stream, own);
  CHECK((tenant.scope.live_bytes() == 0 && tenant.scope.peak_live_bytes() == 3 * MiB + 256));
  CHECK(pool.drains());
}

TEST_CASE("a free credits the block's own scope, through any resource and on any stream") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  const scoped_subject owner{pool, "owner"}, stranger{pool, "stranger"};
  CUstream own = new_or_busy_stream(gpu, pool), other = gpu.stream();
  for (CUstream stream : {own, other, CUstream{}}) {
    for (const subject& through : {pool, subject{stranger.resource()}}) {
      void* const block = owner.allocate(own, size);
      gpu.synchronize(own);
      through.free(stream, block);
      through.free(own, through.allocate(own, size));
      CHECK(owner.scope.live_bytes() + stranger.scope.live_bytes() == 0);
    }
  }
  const recorded_invalid_frees invalid;
  void* const block = owner.allocate(own, size);
  for (int i = 0; i < 2; ++i) owner.free(own, block);
  CHECK((invalid.pointers.size() == 1 && owner.scope.live_bytes() == 0));
}

TEST_CASE("a refusal names the scope whose limit was met, counts nothing, and waits for nothing") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  pool.pool().set_out_of_memory_handler([](const out_of_memory&) {
    FAIL_CHECK("not the pool's");
    return false;
  });
  const scoped_subject tenant{pool, "tenant", 3 * MiB};
  const scoped_subject first{tenant, "first", 2 * MiB}, second{tenant, "second", 2 * MiB};
  CUstream stream = gpu.stream();
  pool.free(stream, pool.allocate(stream, 8 * MiB));  // So that each request could be a hit.
  void* const block = first.allocate(stream, 2 * MiB);
  const std::uint64_t allocations = pool.statistics().allocations;
  gpu.block(stream);

  const out_of_memory own = refusal_of(first, stream, 1);
  CHECK((own.scope() == "first" && own.stream() == stream));
  CHECK_THAT(own.what(), ContainsSubstring("scope \"tenant/first\" has 2.0 MiB live and a limit of 2.0 MiB"));
  const out_of_memory outer = refusal_of(second, stream, MiB + 1);
  CHECK((outer.scope() == "tenant" && outer.live_bytes() == 2 * MiB && outer.requested_bytes() == MiB + 1));
  CHECK(refusal_of(second, cpu, SIZE_MAX).scope() == "second");
  CHECK(second.try_allocate(stream, MiB + 1) == nullptr);

  CHECK(gpu.is_busy(stream));
  gpu.unblock();
  CHECK((second.scope.peak_live_bytes() == 0 && tenant.scope.peak_live_bytes() == 2 * MiB));
  CHECK(pool.statistics().allocations == allocations);
  second.free(stream, second.allocate(stream, MiB));
  first.free(stream, block);
}

TEST_CASE("a request that the pool refuses counts in no scope") {
  checked_rig gpu;
  const subject pool = cached_device_pool(capped_at(8 * MiB));
  const scoped_subject query{pool, "query", 16 * MiB};
  for (int i = 0; i < 2; ++i) CHECK(refusal_of(query, cpu, 16 * MiB).scope().empty());
  CHECK(query.try_allocate(cpu, 16 * MiB) == nullptr);
  CHECK_THROWS_AS(query.allocate(cpu, 16 * MiB, 3), std::invalid_argument);
  CHECK(query.allocate(cpu, 0) == nullptr);
  CHECK(query.scope.peak_live_bytes() == 0);
  query.free(cpu, query.allocate(cpu, 8 * MiB));
}

TEST_CASE("a scope's limit can move below its live bytes, and away") {
  checked_rig gpu;
  const subject pool = cached_device_pool();
  const scoped_subject query{pool, "query"};
  CHECK(query.scope.limit() == SIZE_MAX);
  void* const block = query.allocate(cpu, 2 * KiB);
  query.scope.set_limit(KiB);
  CHECK(refusal_of(query, cpu, 1).live_bytes() == 2 * KiB);
  query.free(cpu, block);
  query.free(cpu, query.allocate(cpu, KiB));
  query.scope.set_limit(0);
  CHECK(query.try_allocate(cpu, 1) == nullptr);
  query.scope.set_limit(SIZE_MAX);
  query.free(cpu, query.allocate(cpu, MiB));
}

TEST_CASE("threads never take a shared scope past its limit, and can fill it") {
  checked_rig gpu;
  const subject pool = cached_device_pool();
  constexpr std::size_t threads = 6, blocks_that_fit = 10, bytes = 64 * KiB;
  const scoped_subject tenant{pool, "tenant", blocks_that_fit * bytes};
  std::atomic<std::size_t> held{0}, excesses{0};
  std::vector<std::thread> workers(threads);
  for (std::thread& worker : workers) {
    worker = std::thread{[&, stream = gpu.stream()] {
      for (int round = 0; round < 100; ++round) {
        const scoped_subject query{tenant, "query"};
        std::vector<void*> blocks;
        while (void* block = query.try_allocate(stream, bytes)) {
          blocks.push_back(block);
          if (++held > blocks_that_fit) ++excesses;
        }
        for (void* block : blocks) --held, pool.free(stream, block);
      }
    }};
  }
  for (std::thread& worker : workers) worker.join();
  CHECK(excesses == 0);
  CHECK((tenant.scope.live_bytes() == 0 && tenant.scope.peak_live_bytes() == tenant.scope.limit()));
}

TEST_CASE("a block that grows in place needs room in its scope for the difference alone") {
  checked_rig gpu;
  const subject pool = cached_pool_on(backing::pages);
  const scoped_subject query{pool, "query", 100 * MiB};
  CUstream stream = gpu.stream();
  void* block = query.allocate(stream, 64 * MiB);
  void* const in_the_way = pool.allocate(stream, 16 * MiB);
  REQUIRE(query.resize(stream, block, 64 * MiB, 96 * MiB));
  CHECK_THROWS_SAYING(query.resize(stream, block, 96 * MiB, 101 * MiB), out_of_memory, "scope \"query\"");
  CHECK(query.scope.live_bytes() == 96 * MiB);
  REQUIRE(query.resize(stream, block, 96 * MiB, 32 * MiB));
  CHECK((query.scope.live_bytes() == 32 * MiB && query.scope.peak_live_bytes() == 96 * MiB));
  for (void* live : {block, in_the_way}) pool.free(stream, live);
  CHECK(query.scope.live_bytes() == 0);
}

TEST_CASE("a scope counts a graph's block from its allocation to its free") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  const scoped_subject query{pool, "query", 2 * size};
  CUstream stream = gpu.stream();
  gpu.begin_capture(stream);
  void* const result = query.allocate(stream, size);
  for (int i = 0; i < 3; ++i) {
    void* const scratch = query.allocate(stream, size);
    CHECK(refusal_of(query, stream, 1).scope() == "query");
    gpu.write(stream, scratch, size, 1);
    query.free(stream, scratch);
  }
  gpu.destroy(finish(gpu, stream));
  CHECK(query.scope.live_bytes() == size);
  query.free(stream, result);
  CHECK(query.scope.live_bytes() == 0);
  CHECK(gpu.eventually([&] { return pool.drains(); }));
}

TEST_CASE("a leak keeps its scope's name, and scopes that have ended take no memory") {
  checked_rig gpu;
  const subject pool = cached_device_pool();
  const auto leak = [&] {
    return scoped_subject{scoped_subject{pool, "tenant"}, "query"}.allocate(cpu, KiB);
  };
  void* const leaked = leak();
  pool.free(cpu, leak());
  const detail::scope_table& table = *detail::process().scopes;
  const std::size_t records = table.size();
  for (int i = 0; i < 1000; ++i) {
    const scoped_subject other{pool, "other"};
    other.free(cpu, other.allocate(cpu, KiB));
  }
  for (int i = 0; i < 1000; ++i) pool.free(cpu, leak());
  CHECK(table.size() == records);
  CHECK_THAT(pool.pool().snapshot().leak_report(),
             ContainsSubstring("scope tenant/query: 1.0 KiB in 1 block"));
  pool.free(cpu, leaked);
}

TEST_CASE("a leak report groups blocks by scope and size, largest first, in a screenful") {
  checked_rig gpu;
  const subject pool{{kind::device, true}};
  if (!pool.caches()) SKIP("the cache is switched off");
  const std::size_t scopes = GENERATE(2U, 6U, 7U, 500U);
  std::vector<void*> blocks;
  for (std::size_t i = 1; i < scopes; ++i) {
    const scoped_subject query{pool, "query " + std::to_string(i)};
    for (std::size_t step = 1; step <= 30; ++step) blocks.push_back(query.allocate(cpu, 256 * step));
  }
  const scoped_subject worst{pool, "worst"};
  blocks.push_back(worst.allocate(cpu, MiB));
  for (int i = 0; i < 8192; ++i) blocks.push_back(worst.allocate(cpu, 512));

  const pool_snapshot snapshot = pool.pool().snapshot();
  const std::string report = snapshot.leak_report();
  CHECK(std::count(report.begin(), report.end(), '\n') <= 24);
  CHECK_THAT(report, Catch::Matchers::Matches(
                         "outstanding blocks: " + std::to_string(blocks.size()) +
                         ", .*\n  scope worst: 5.0 MiB in 8193 blocks\n"
                         "    4.0 MiB in 8192 blocks of 512 B, the first at 0x.*\n"
                         "    1.0 MiB in 1 block of 1.0 MiB, at 0x.*\n"
                         "  scope query 1: 116.2 KiB in 30 blocks\n    7.5 KiB in 1 block(.*\n)*"));
  CHECK_THAT(report,
             ContainsSubstring(scopes == 500 ? "495 other scopes: 56.2 MiB in 14850 blocks" : "other sizes"));
  CHECK_THAT(snapshot.summary(), ContainsSubstring("scope worst: 5.0 MiB in 8193 blocks"));
  for (void* block : blocks) pool.free(cpu, block);
}

TEST_CASE("any name gives a label of one line, which tells scopes apart") {
  checked_rig gpu;
  const subject pool{{kind::device, true}};
  CHECK(label_in_snapshot(pool).empty());
  CHECK(label_in_snapshot(scoped_subject{pool, ""}) == "unnamed");
  CHECK(label_in_snapshot(scoped_subject{scoped_subject{pool, "a/b"}, "c\\"}) == R"(a\/b/c\\)");
  CHECK(label_in_snapshot(scoped_subject{pool, {"%s\n\0\x1b;", 6}}) == R"(%s\x0a\x00\x1b\x3b)");

  const std::string name = std::string(199, 'x') + "\u00e9" + std::string(100'000, 'y');
  const scoped_subject query{scoped_subject{pool, name}, name};
  const std::string cut = std::string(199, 'x') + "...";
  const std::string label = cut + "/" + cut;
  CHECK((query.scope.name() == name && label_in_snapshot(query) == label));
  query.scope.set_limit(0);
  const out_of_memory error = refusal_of(query, cpu, 1);
  CHECK(error.scope() == name);
  CHECK_THAT(error.what(), Catch::Matchers::EndsWith("or raise its limit."));
}
