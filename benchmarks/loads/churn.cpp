// Streams that keep replacing large blocks with ones of other sizes.
#include <array>
#include <benchmarks/programs/program.hpp>
#include <deque>
#include <optional>

#include "marked_block.hpp"
#include "stopwatch.hpp"
#include "threads.hpp"

namespace cupool::loads {
namespace {

/// One stream's live blocks, which add up to about 1.4 GiB.
class working_set {
 public:
  working_set(provider& memory, cudaStream_t stream, std::size_t seed)
      : memory_{memory}, stream_{stream}, random_{seed} {
    for (std::optional<marked_block>& block : blocks_) replace(block);
  }

  void step() {
    replace(blocks_[random_() % blocks_.size()]);
    if (++steps_ % steps_between_waits == 0) check(cudaStreamSynchronize(stream_));
  }

 private:
  static constexpr unsigned steps_between_waits = 64;

  /// The free comes first.
  void replace(std::optional<marked_block>& block) {
    block.emplace(memory_, stream_, programs::draw_size(random_, mebibyte, 256 * mebibyte));
  }

  provider& memory_;
  cudaStream_t stream_;
  std::mt19937 random_;
  std::array<std::optional<marked_block>, 32> blocks_;
  std::size_t steps_ = 0;
};

/// Steps the sets in rotation, and returns the number of steps.
std::size_t step_until(std::deque<working_set>& sets, const stopwatch& run, seconds end) {
  std::size_t steps = 0;
  for (; run.elapsed() < end; ++steps) sets[steps % sets.size()].step();
  return steps;
}

}  // namespace

load churn(std::string name, unsigned streams, unsigned threads, seconds length) {
  const auto run = [threads, length](provider& memory, const stream_set& all) -> figures {
    // The speed is taken at the end, when the pool has had time to grow.
    const seconds timed = length / 3;
    std::atomic<std::size_t> timed_steps{0};
    std::size_t peak_at_middle = 0;
    const stopwatch whole;
    run_threads(threads, [&](std::size_t thread) {
      std::deque<working_set> sets;
      for (std::size_t i = thread; i < all.size(); i += threads) sets.emplace_back(memory, all[i], i);
      step_until(sets, whole, length / 2);
      if (thread == 0) peak_at_middle = memory.peak_device_bytes();
      step_until(sets, whole, length - timed);
      timed_steps += step_until(sets, whole, length);
    });
    return {{"steps_a_second", static_cast<double>(timed_steps) / timed.count()},
            {"middle_peak_mib", in_mebibytes(peak_at_middle)}};
  };
  return {std::move(name), streams, length, run};
}

}  // namespace cupool::loads
