// Where a pool puts its pages, how large they are, and when it moves them rather than grow.
#include <core/simulated.hpp>
#include <deque>
#include <patterns/draw.hpp>

using namespace cupool;
using namespace cupool::test;

namespace {

/// Keeps replacing one of a number of blocks with one of a random size.
class churn {
 public:
  std::size_t live_peak = 0;

  churn(const subject& pool, CUstream stream, std::size_t blocks, std::uint64_t seed = 1)
      : pool_{pool}, stream_{stream}, blocks_(blocks), random_{seed} {}
  churn(const churn&) = delete;
  churn& operator=(const churn&) = delete;
  ~churn() {
    for (const auto& [pointer, bytes] : blocks_) pool_.free(stream_, pointer);
  }

  void run(int steps, std::size_t smallest, std::size_t largest) {
    while (steps-- > 0) {
      auto& [pointer, bytes] = blocks_[random_.below(blocks_.size())];
      pool_.free(stream_, pointer);
      live_ -= std::exchange(bytes, random_.between(smallest, largest));
      pointer = pool_.allocate(stream_, bytes);
      live_peak = std::max(live_peak, live_ += bytes);
    }
  }

 private:
  const subject& pool_;
  CUstream stream_;
  std::vector<std::pair<void*, std::size_t>> blocks_;
  patterns::draw random_;
  std::size_t live_ = 0;
};

}  // namespace

TEST_CASE("the old addresses of moved pages are unmapped and used again") {
  checked_machine machine;
  const subject pool{on_pages, capped_at(384 * MiB)};
  churn program{pool, machine.create_stream(), 8};
  for (int step = 0; step < 3000; ++step) program.run(1, 2 * MiB, 48 * MiB), machine.advance(500);
  const simulator::census now = machine.count();
  CHECK(machine.calls("cuMemMap") > 4 * now.pages);
  CHECK((now.ranges == 1 && now.mappings <= now.pages + 12));
}

TEST_CASE("sizes that never settle make a pool grow until it moves few pages, with a limit too") {
  checked_machine machine;
  const bool limited = GENERATE(false, true);
  const subject pool{on_pages, capped_at(limited ? 8192 * MiB : 0)};
  churn program{pool, machine.create_stream(), 1000};
  program.run(100'000, 256, 64 * MiB);
  const std::uint64_t before = machine.calls("cuMemMap");
  program.run(50'000, 256, 64 * MiB);
  const std::uint64_t maps = machine.calls("cuMemMap") - before;
  CAPTURE(limited, maps);
  CHECK(maps < 100);
  CHECK(pool.statistics().peak_reserved_bytes <= program.live_peak / 100 * 120);
}

TEST_CASE("a job whose moves take little of its time keeps moving pages, and stays near its live peak") {
  checked_machine machine;
  const subject pool{on_pages};
  churn program{pool, machine.create_stream(), 12};
  const bool is_slow = GENERATE(false, true);
  for (int step = 0; step < 2000; ++step) {
    program.run(1, 64 * MiB, 512 * MiB);
    if (is_slow) machine.advance(500);
  }
  const std::size_t reserved = pool.statistics().peak_reserved_bytes;
  CAPTURE(is_slow, program.live_peak, reserved);
  CHECK((reserved <= program.live_peak / 100 * 102 + 128 * MiB) == is_slow);
}

TEST_CASE("a pool that grows fast takes large pages, whatever the size of its blocks") {
  checked_machine machine;
  const subject pool{on_pages};
  CUstream stream = machine.create_stream();
  const std::size_t bytes = GENERATE(MiB / 2, 3 * MiB, 20 * MiB, 500 * MiB);
  std::vector<void*> blocks(8192 * MiB / bytes);
  for (void*& block : blocks) block = pool.allocate(stream, bytes);
  CHECK(machine.count().pages <= 8192 / 32 + 160);
  CHECK(pool.statistics().cached_bytes <= 32 * MiB);
  for (void* block : blocks) pool.free(stream, block);
}

TEST_CASE("a pool takes small pages while it has the time, and large ones while it keeps being trimmed") {
  checked_machine machine;
  const subject pool{on_pages};
  const auto pages_for_a_gibibyte = [&] {
    pool.free(cpu, pool.allocate(cpu, 1024 * MiB));
    const std::size_t pages = machine.count().pages;
    pool.trim();
    return pages;
  };
  machine.advance(3000);
  CHECK(pages_for_a_gibibyte() == 128);
  CHECK(pages_for_a_gibibyte() == 32);
  CHECK(pages_for_a_gibibyte() == 8);
  machine.advance(100'000);
  CHECK(pages_for_a_gibibyte() == 128);
}

TEST_CASE("lesser blocks that were allocated among large ones keep none of their pages") {
  checked_machine machine;
  const subject pool{on_pages};
  CUstream stream = machine.create_stream();
  const std::size_t lesser = GENERATE(300 * KiB, 2 * MiB, 11 * MiB / 2), large = GENERATE(20 * MiB, 86 * MiB);
  std::vector<void*> staying(200), leaving(200);
  for (std::size_t i = 0; i < staying.size(); ++i)
    leaving[i] = pool.allocate(stream, large), staying[i] = pool.allocate(stream, lesser);
  for (void* block : leaving) pool.free(stream, block);
  pool.trim();
  CHECK(pool.statistics().cached_bytes <= 32 * MiB);
  for (void* block : staying) pool.free(stream, block);
}

TEST_CASE("eight streams with large blocks share their gaps, and so need little slack and few moves") {
  simulator::machine_description description;
  description.check_order = false;
  checked_machine machine{description};
  const subject pool{on_pages};
  std::deque<churn> programs;
  for (std::uint64_t seed = 0; seed < 8; ++seed)
    programs.emplace_back(pool, machine.create_stream(), 32, seed);
  const auto moves_in = [&](int rounds) {
    const std::uint64_t before = machine.calls("cuMemUnmap");
    for (; rounds > 0; --rounds) {
      for (churn& program : programs) program.run(1, MiB, 256 * MiB);
    }
    return machine.calls("cuMemUnmap") - before;
  };
  moves_in(2000);
  CHECK(moves_in(2000) < 200);
  const pool_statistics now = pool.statistics();
  CHECK(now.peak_reserved_bytes <= now.peak_live_bytes / 100 * 130);
}

TEST_CASE("without pinned pools to ask, a stream that follows a free grows instead") {
  simulator::machine_description description;
  description.gpus[0].numa_memory_pools = false;
  checked_machine machine{description};
  const subject pool{on_pages};
  CUstream first = machine.create_stream(), second = machine.create_stream();
  machine.keep_busy(first, 1000);
  pool.free(first, pool.allocate(first, 256 * MiB));
  machine.wait(second, first);
  pool.free(second, pool.allocate(second, 256 * MiB));
  CHECK(machine.is_busy(first));
  CHECK(pool.statistics().reserved_bytes == 512 * MiB);
}

TEST_CASE("tokens come back from streams that have gone, so that later ones can still follow each other") {
  checked_machine machine;
  const subject pool{on_pages};
  for (int request = 0; request < 2000; ++request) {
    CUstream brief = machine.create_stream();
    pool.free(brief, pool.allocate(brief, 16 * MiB));
    machine.destroy_stream(brief);
    machine.advance(5);
  }
  CUstream first = machine.create_stream(), second = machine.create_stream();
  machine.keep_busy(first, 1000);
  pool.free(first, pool.allocate(first, 512 * MiB));
  machine.wait(second, first);
  pool.free(second, pool.allocate(second, 512 * MiB));
  CHECK(pool.statistics().reserved_bytes < 768 * MiB);
}
