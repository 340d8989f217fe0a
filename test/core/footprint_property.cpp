// The promise about memory, on random programs with the GPU behind the CPU. CUPOOL_PROPERTY_SEED sets the
// first seed, and CUPOOL_FOOTPRINT_PROGRAMS their number.
#include <core/pool_stage.hpp>
#include <core/settings.hpp>
#include <core/simulated.hpp>

using namespace cupool;
using namespace cupool::test;

namespace {

/// Also uses each block, so that the machine sees any reuse that comes too early.
class machine_stage final : public pool_stage {
 public:
  machine_stage(simulator::machine& machine, allocator which)
      : pool_stage{which, kind::device, 0}, machine_{machine} {}

  void* allocate(CUstream on, std::size_t bytes) override {
    void* const pointer = pool_stage::allocate(on, bytes);
    if (pointer != nullptr) machine_.write(on, pointer, bytes, 1);
    return pointer;
  }

  void deallocate(CUstream on, void* pointer, std::size_t bytes) override {
    machine_.expect(on, pointer, bytes, 1);
    pool_stage::deallocate(on, pointer, bytes);
  }

  CUstream new_stream() override { return machine_.create_stream(); }
  void destroy(CUstream ended) override { machine_.destroy_stream(ended); }
  void synchronize(CUstream awaited) override { machine_.synchronize(awaited); }
  void order_after(CUstream later, CUstream earlier) override { machine_.wait(later, earlier); }
  void work(CUstream on, unsigned length) override { machine_.keep_busy(on, length); }
  void on_new_thread(const std::function<void(CUstream)>& /*body*/) override {
    FAIL("these programs have one thread");
  }

 private:
  simulator::machine& machine_;
};

footprint weigh(std::uint64_t seed, allocator which) {
  simulator::machine_description description;
  description.longest_lag = std::array<std::uint64_t, 3>{UINT64_MAX, 40, 4}[seed % 3];
  description.gpus[0].memory = std::size_t{1} << 42;
  checked_machine machine{description};
  machine_stage stage{machine, which};
  const footprint result = stage.run(patterns::random_pattern(seed));
  stage.pool().access().validate();
  machine.synchronize_all();
  return result;
}

}  // namespace

TEST_CASE("a random program takes little more than on the driver's pool", "[property][footprint]") {
  const std::uint64_t first = setting("CUPOOL_PROPERTY_SEED", 1);
  const std::uint64_t programs = setting("CUPOOL_FOOTPRINT_PROGRAMS", 200);
  const allocator which = GENERATE(allocator::cupool, allocator::pages);
  CAPTURE(which);
  std::vector<std::uint64_t> unlucky;
  for (std::uint64_t seed = first; seed < first + programs; ++seed) {
    const footprint own = weigh(seed, which);
    const footprint driver = weigh(seed, allocator::driver);
    if (own.is_within_reach_of(driver)) continue;
    unlucky.push_back(seed);
    CAPTURE(seed, own.peak_mebibytes, driver.peak_mebibytes);
    CHECK(own.peak_mebibytes <= driver.peak_mebibytes * 2);
    // The excess is the driver's gaps, and not memory that cupool holds. On pages, the two cannot be told
    // apart.
    if (which != allocator::pages) CHECK(own.taken_mebibytes <= reach_of(driver.taken_mebibytes));
  }
  // Where the driver's own peak is several times the live one, it swings with the place of a single block.
  CAPTURE(unlucky);
  CHECK(unlucky.size() <= (programs + 99) / 100);
}
