// Another thread of a random program. It runs while the first is held up in a driver call, so that whatever
// the pool has left half done there is met by other calls.
#pragma once

#include <core/subject.hpp>
#include <functional>
#include <random>
#include <simulator/machine.hpp>
#include <thread>
#include <utility>

namespace cupool::test {

class bystander {
 public:
  /// `any_stream` gives a stream that does not capture, or null. In a capped pool it only looks on, because
  /// an allocation could wait for the thread that is held up.
  bystander(simulator::machine& machine, const subject& pool, std::uint64_t seed, bool capped,
            std::function<CUstream()> any_stream)
      : machine_{machine}, pool_{pool}, random_{seed}, capped_{capped}, any_stream_{std::move(any_stream)} {
    machine_.before_blocking_calls([this] {
      if (active_ || random_() % 16 != 0) return;
      active_ = true;
      std::thread{[this] { act(); }}.join();
      active_ = false;
    });
  }
  bystander(const bystander&) = delete;
  bystander& operator=(const bystander&) = delete;
  ~bystander() { machine_.before_blocking_calls({}); }

  /// Runs `step` without it. A sleep holds up every call that maps or unmaps, and forbids allocations.
  template <class Step>
  void sit_out(Step step) {
    const auto come_back = [](bool* busy) { *busy = false; };
    const std::unique_ptr<bool, decltype(come_back)> at_return{&(active_ = true), come_back};
    step();
  }

 private:
  /// Would hang, and so fail the test, if the other thread held any heap's lock.
  void act() {
    machine_.set_device(0);
    machine_.advance(random_() % 10);
    (void)pool_.statistics();
    if (capped_) return;
    const std::size_t bytes = std::size_t{256} << random_() % 16;
    CUstream first = any_stream_();
    CUstream last = first != nullptr && random_() % 2 == 0 ? any_stream_() : nullptr;
    void* pointer = nullptr;
    try {
      pointer = pool_.allocate(first, bytes);
    } catch (const cuda_error&) {
      return;  // An injected failure.
    }
    machine_.expect_unused(first, pointer, bytes);
    if (last != nullptr) machine_.wait(last, first);
    if (last == nullptr) last = first;
    if (last != nullptr) machine_.keep_busy(last, random_() % 20);
    machine_.write(last, pointer, bytes, 0);
    pool_.free(last, pointer);
  }

  simulator::machine& machine_;
  const subject& pool_;
  std::mt19937_64 random_;
  bool capped_;
  std::function<CUstream()> any_stream_;
  bool active_ = false;
};

}  // namespace cupool::test
