// Blocks that are freed on another stream while the CPU is far ahead of the GPU. An allocator that makes the
// CPU wait for queued work lengthens these steps.
#include <algorithm>
#include <array>

#include "marked_block.hpp"
#include "stopwatch.hpp"

namespace cupool::loads {
namespace {

constexpr unsigned steps_in_a_run = 9;

/// Calls `step` with the numbers from 1. The first call grows the pool, and so tends to be the slowest.
template <class Step>
figures time_steps(const Step& step) {
  std::array<double, steps_in_a_run> times{};
  for (unsigned done = 0; done < steps_in_a_run; ++done) {
    const stopwatch watch;
    step(done + 1);
    times[done] = watch.elapsed().count();
  }
  std::sort(times.begin(), times.end());
  return {{"step_ms", times[steps_in_a_run / 2]}, {"slowest_step_ms", times.back()}};
}

void order_after(cudaStream_t later, cudaStream_t earlier, cudaEvent_t through) {
  check(cudaEventRecord(through, earlier));
  check(cudaStreamWaitEvent(later, through));
}

/// For the GPU, and as much again for the CPU.
constexpr milliseconds work_in_a_step{40};

figures take_turns(provider& memory, const stream_set& streams) {
  constexpr unsigned blocks_in_a_step = 16;
  constexpr milliseconds turn = work_in_a_step / (2 * blocks_in_a_step);
  const cudaStream_t producer = streams[0], consumer = streams[1];
  const programs::owned_event baton;
  const auto pass_block = [&] {
    marked_block block{memory, producer, 256 * mebibyte};
    keep_busy(producer, turn);
    order_after(consumer, producer, baton);
    block.hand_to(consumer);
    keep_busy(consumer, turn);
  };
  return time_steps([&](unsigned) {
    for (unsigned i = 0; i < blocks_in_a_step; ++i) {
      pass_block();
      order_after(producer, consumer, baton);
    }
    for (const stopwatch cpu_work; cpu_work.elapsed() < work_in_a_step;) continue;
    check(cudaStreamSynchronize(producer));
  });
}

/// The gate opens by itself after this, or an allocator that waits for the GPU would wait for ever.
constexpr milliseconds gate_patience{250};

figures pass_behind_gate(provider& memory, const stream_set& streams) {
  constexpr std::size_t laps = 2;
  void* pinned = nullptr;
  check(cudaMallocHost(&pinned, sizeof(unsigned)));
  const std::shared_ptr<void> owner{pinned, cudaFreeHost};
  auto* const opened = static_cast<volatile unsigned*>(pinned);
  *opened = 0;
  const programs::owned_event baton;
  return time_steps([&](unsigned step) {
    wait_at_gate(streams[0], opened, step, gate_patience);
    for (std::size_t leg = 0; leg < laps * streams.size(); ++leg) {
      const cudaStream_t from = streams[leg % streams.size()], to = streams[(leg + 1) % streams.size()];
      marked_block block{memory, from, 128 * mebibyte};
      order_after(to, from, baton);
      block.hand_to(to);
    }
    *opened = step;
    check(cudaStreamSynchronize(streams[0]));  // The last leg ends there.
  });
}

}  // namespace

load taking_turns(std::string name) {
  return {std::move(name), 2, steps_in_a_run * 2 * work_in_a_step, take_turns};
}

load behind_a_gate(std::string name) {
  return {std::move(name), 6, steps_in_a_run * gate_patience, pass_behind_gate};
}

}  // namespace cupool::loads
