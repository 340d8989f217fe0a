// Runs random programs. CUPOOL_PROPERTY_OPERATIONS sets the total length, and CUPOOL_PROPERTY_SEED the first
// seed.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <core/random_program.hpp>
#include <core/settings.hpp>
#include <set>

using cupool::backing;
using cupool::test::host_memory;
using cupool::test::setting;

namespace {

/// Each of `symbols` must have been made to fail in some program, unless there were few.
void run_programs(backing source, std::uint64_t usual_length, std::initializer_list<const char*> symbols,
                  host_memory host = host_memory::unused) {
  constexpr std::uint64_t each = 4000;
  const std::uint64_t first = setting("CUPOOL_PROPERTY_SEED", 1);
  const std::uint64_t programs = (setting("CUPOOL_PROPERTY_OPERATIONS", usual_length) + each - 1) / each;
  std::set<std::string> failed;
  for (std::uint64_t seed = first; seed < first + programs; ++seed) {
    INFO("CUPOOL_PROPERTY_SEED=" << seed);
    cupool::test::random_program program{seed, source, host};
    REQUIRE_NOTHROW(program.run(each));
    for (const std::string& symbol : program.machine().failed_symbols()) failed.insert(symbol);
  }
  if (programs * each < usual_length) return;
  for (const char* symbol : symbols) {
    CAPTURE(symbol);
    CHECK(failed.count(symbol) == 1);
  }
}

}  // namespace

TEST_CASE("random programs get no memory early, touch no dead handle, block under no lock and leak nothing",
          "[property]") {
  run_programs(
      backing::driver_pool, 600'000,
      {"cuMemAllocFromPoolAsync", "cuMemFreeAsync", "cuEventCreate", "cuEventRecord", "cuEventQuery",
       "cuStreamGetId", "cuStreamIsCapturing", "cuStreamSynchronize", "cuCtxSynchronize", "cuCtxGetId",
       "cuUserObjectCreate", "cuGraphRetainUserObject", "cuGraphNodeGetDependencies_v2"});
}

TEST_CASE("random programs on pages get no page early, use no unmapped address and leak nothing",
          "[property]") {
  run_programs(backing::pages, 400'000,
               {"cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemUnmap", "cuEventRecord", "cuEventQuery"});
}

TEST_CASE("random programs that sleep and overflow lose no data, keep to their limits and leak nothing",
          "[property]") {
  run_programs(backing::pages, 200'000,
               {"cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemUnmap", "cuMemcpyAsync", "cuStreamCreate",
                "cuStreamSynchronize", "cuMemHostRegister_v2", "cuMemHostUnregister"},
               host_memory::for_sleep_and_overflow);
}

TEST_CASE("random programs on plain allocations get no memory early, span no two of them and leak nothing",
          "[property]") {
  run_programs(backing::plain, 200'000,
               {"cuMemAlloc_v2", "cuMemFree_v2", "cuMemHostRegister_v2", "cuMemAllocManaged"});
}

TEST_CASE("random programs with checks get no report, and no check races with their work", "[property]") {
  const cupool::test::scoped_setting checks{"CUPOOL_CHECKS", "1"};
  const cupool::test::scoped_setting quarantine{"CUPOOL_QUARANTINE_SIZE", GENERATE("2MiB", "64MiB")};
  run_programs(backing::driver_pool, 40'000, {"cuLaunchKernel", "cuEventRecord", "cuEventQuery"});
  run_programs(backing::plain, 20'000, {});
  run_programs(backing::pages, 20'000, {}, host_memory::for_sleep_and_overflow);
}
