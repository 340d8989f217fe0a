// How much memory pinned tensors keep.
#include <deque>
#include <random>
#include "stage.hpp"

using namespace cupool;
using namespace cupool::test;

namespace {

struct pinned_stage : torch_stage {
  void* pin(std::size_t bytes) { return engine.allocate_pinned({bytes}).pointer; }
  void unpin(void* block) { engine.free_pinned(block, {}); }
  figures read_pinned() { return engine.pinned_books().at(0)->read_figures(); }
  std::size_t kept() { return static_cast<std::size_t>(read_pinned().reserved_bytes.all.current); }

  double peak_ratio() {
    const figures now = read_pinned();
    return static_cast<double>(now.reserved_bytes.all.peak) / static_cast<double>(now.live_bytes.all.peak);
  }

  /// Pins `count` tensors, and frees them.
  void step(std::size_t count, std::size_t bytes) {
    std::vector<void*> blocks;
    while (blocks.size() < count) blocks.push_back(pin(bytes));
    for (void* block : blocks) unpin(block);
  }
};

}  // namespace

TEST_CASE("pinned memory stays near its live peak while sizes change, and nothing waits for the device") {
  pinned_stage stage;
  std::mt19937 random{GENERATE(range(0U, 8U))};
  const std::size_t size = GENERATE(3 * MiB, 22 * MiB, 100 * MiB);
  const auto draw = [&] { return size + random() % size; };
  double bound = 1.25;
  stage.machine.keep_busy(stage.side, 1'000'000'000);
  SECTION("each step has a size of its own") {
    for (int step = 0; step < 40; ++step) stage.step(32, draw());
  }
  SECTION("and as many bytes as the others") {
    for (int step = 0; step < 40; ++step) {
      const std::size_t bytes = draw();
      stage.step(64 * size / bytes, bytes);
    }
  }
  SECTION("they keep growing") {
    for (std::size_t bytes = size; bytes < 8 * size; bytes += size / 16) stage.step(8, bytes);
  }
  SECTION("they pass through a queue") {
    std::deque<void*> queue;
    const std::size_t length = GENERATE(3, 8, 32);
    if (length == 32) bound = 1.28;  // Each place ends up with room for the largest size.
    for (int step = 0; step < 2000; ++step) {
      queue.push_back(stage.pin(draw()));
      if (queue.size() > length) stage.unpin(queue.front()), queue.pop_front();
    }
    for (void* block : queue) stage.unpin(block);
  }
  CAPTURE(size);
  CHECK(stage.peak_ratio() <= bound);
  CHECK(stage.read_pinned().reserved_bytes.all.added <= 13 * stage.read_pinned().live_bytes.all.peak);
  CHECK(stage.machine.is_busy(stage.side));
  stage.pools.get(memory_kind::pinned, 0).pool().validate();
}

TEST_CASE("a small pinned tensor does not keep the memory of a large one") {
  pinned_stage stage;
  const std::size_t large = GENERATE(128 * MiB, 2048 * MiB), small = GENERATE(KiB, 4 * MiB);
  stage.step(1, large);
  void* const block = stage.pin(small);
  stage.engine.empty_pinned_cache();
  CHECK(stage.kept() <= 4 * MiB);
  stage.unpin(block);
}

TEST_CASE("joined pinned memory is the same memory, and a trim returns all of it") {
  pinned_stage stage;
  std::array<char*, 4> parts{};
  for (char*& part : parts) (part = static_cast<char*>(stage.pin(8 * MiB)))[5] = 7;
  for (char* part : parts) stage.unpin(part);
  if (GENERATE(false, true)) {
    stage.machine.fail("cuMemHostRegister_v2", CUDA_ERROR_UNKNOWN);
    CHECK_THROWS_AS(stage.pin(40 * MiB), cuda_error);
    CHECK(stage.kept() == 32 * MiB);
  }
  auto* const whole = static_cast<char*>(stage.pin(40 * MiB));
  CHECK(stage.kept() == 40 * MiB);
  for (std::size_t part = 0; part < 5; ++part) CHECK(whole[part * 8 * MiB + 5] == (part < 4 ? 7 : 0));
  stage.unpin(whole);
  auto* const larger = static_cast<char*>(stage.pin(50 * MiB));
  CHECK(larger[24 * MiB + 5] == 7);
  stage.unpin(larger);
  stage.engine.empty_pinned_cache();
  CHECK(stage.machine.count().allocations == 0);
  CHECK(stage.pools.get(memory_kind::pinned, 0).statistics().reserved_bytes == 0);
}

TEST_CASE("pinned memory that a copy still reads is not joined") {
  pinned_stage stage;
  void* const block = stage.pin(8 * MiB);
  stage.machine.keep_busy(stage.main, 1000);
  stage.engine.record_pinned(block, {stage.main});
  stage.unpin(block);
  stage.step(1, 16 * MiB);
  CHECK(stage.kept() == 24 * MiB);
}
