// Runs random programs. CUPOOL_PROPERTY_OPERATIONS sets the total length, and CUPOOL_PROPERTY_SEED the first
// seed.
#include <catch2/catch_test_macros.hpp>
#include <core/random_program.hpp>
#include <core/settings.hpp>
#include <set>

using cupool::test::setting;

TEST_CASE("random programs get no memory early, touch no dead handle, block under no lock and leak nothing",
          "[property]") {
  constexpr std::uint64_t each = 4000;
  const std::uint64_t first = setting("CUPOOL_PROPERTY_SEED", 1);
  const std::uint64_t programs = (setting("CUPOOL_PROPERTY_OPERATIONS", 600'000) + each - 1) / each;
  std::set<std::string> failed;
  for (std::uint64_t seed = first; seed < first + programs; ++seed) {
    INFO("CUPOOL_PROPERTY_SEED=" << seed);
    cupool::test::random_program program{seed};
    REQUIRE_NOTHROW(program.run(each));
    for (const std::string& symbol : program.machine().failed_symbols()) failed.insert(symbol);
  }
  if (programs < 150) return;
  for (const char* symbol :
       {"cuMemAllocFromPoolAsync", "cuMemFreeAsync", "cuEventCreate", "cuEventRecord", "cuEventQuery",
        "cuStreamGetId", "cuStreamIsCapturing", "cuStreamSynchronize", "cuCtxSynchronize", "cuCtxGetId",
        "cuUserObjectCreate", "cuGraphRetainUserObject", "cuGraphNodeGetDependencies_v2"}) {
    CAPTURE(symbol);
    CHECK(failed.count(symbol) == 1);
  }
}
