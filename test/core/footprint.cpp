// The promise about memory, on each of the patterns: cupool beside a plain driver pool.
#include <catch2/generators/catch_generators_range.hpp>
#include <core/fixture.hpp>
#include <core/pool_stage.hpp>
#include <src/base/surroundings.hpp>
#include <thread>

using namespace cupool;
using namespace cupool::test;

namespace {

class rig_stage final : public pool_stage {
 public:
  rig_stage(rig& gpu, allocator which, kind memory, std::size_t limit)
      : pool_stage{which, memory, limit}, gpu_{gpu} {}

  CUstream new_stream() override { return gpu_.stream(); }
  void destroy(CUstream ended) override { gpu_.destroy(ended); }
  void synchronize(CUstream awaited) override { gpu_.synchronize(awaited); }
  void order_after(CUstream later, CUstream earlier) override { gpu_.wait(later, earlier); }
  void work(CUstream on, unsigned length) override { gpu_.busy(on, length); }

  void on_new_thread(const std::function<void(CUstream)>& body) override {
    std::thread{[&] {
      gpu_.adopt_thread();
      body(CU_STREAM_PER_THREAD);
    }}.join();
  }

 private:
  rig& gpu_;
};

footprint weigh(const patterns::pattern& pattern, allocator which, kind memory) {
  if (detail::under_compute_sanitizer())
    SKIP("the tool switches the cache off, and runs one kernel at a time");
  checked_rig gpu;
  rig_stage stage{gpu, which, if_supported({memory, true}).memory, pattern.limit};
  const footprint result = stage.run(pattern);
  CHECK(gpu.faults() == nothing);
  CHECK(stage.pool().drains());
  return result;
}

/// Gives the driver's peak.
std::size_t check_promise(const patterns::pattern& pattern, kind memory) {
  const footprint driver = weigh(pattern, allocator::driver, memory);
  for (const allocator which : {allocator::cupool, allocator::pages}) {
    if (which == allocator::pages && memory != kind::device) continue;
    const footprint own = weigh(pattern, which, memory);
    CAPTURE(pattern.name, which, own.peak_mebibytes, driver.peak_mebibytes, own.refusals, driver.refusals);
    CHECK(own.is_within_reach_of(driver));
  }
  return driver.peak_mebibytes;
}

}  // namespace

TEST_CASE("a device pool takes little more than the driver's, which takes what was measured", "[footprint]") {
  const patterns::pattern pattern = GENERATE(from_range(patterns::all_patterns()));
  const std::size_t peak = check_promise(pattern, kind::device);
  // On the simulated driver, this holds the model to the GPU.
  const std::size_t measured = pattern.driver_mebibytes;
  CAPTURE(pattern.name, peak, measured);
  CHECK(std::max(peak, measured) - std::min(peak, measured) <= measured / 20 + 32);
}

TEST_CASE("a pinned pool takes little more than the driver's", "[footprint]") {
  check_promise(GENERATE(from_range(patterns::all_patterns(4))), kind::pinned);
}

TEST_CASE("a managed pool takes little more than the driver's", "[footprint]") {
  const patterns::pattern pattern = GENERATE(from_range(patterns::all_patterns(4)));
  // The driver's managed pools take no limit.
  if (pattern.limit == 0) check_promise(pattern, kind::managed);
}
