// A stream whose launch queue is full holds up only the threads that use it.
#include <atomic>
#include <core/steps.hpp>
#include <src/base/surroundings.hpp>
#include <thread>

using namespace cupool;
using namespace cupool::test;

namespace {

/// Repeats `step` on a thread of its own, and returns once that is stuck behind `gpu.block`.
class stuck_thread {
 public:
  template <class Step>
  stuck_thread(rig& gpu, Step step)
      : gpu_{gpu}, thread_{[this, step] {
          gpu_.adopt_thread();
          for (; !stop_; ++steps_) step();
        }} {
    while (steps_ < 100 || !is_stuck()) {
      seen_ = steps_;
      std::this_thread::sleep_for(std::chrono::milliseconds{30});
    }
  }
  stuck_thread(const stuck_thread&) = delete;
  ~stuck_thread() {
    stop_ = true;
    gpu_.unblock();
    thread_.join();
  }

  /// Asking the stream would block too.
  [[nodiscard]] bool is_stuck() const { return steps_ == seen_; }

 private:
  rig& gpu_;
  std::atomic<bool> stop_{false};
  std::atomic<int> steps_{0};
  int seen_ = 0;
  std::thread thread_;
};

struct backlog_rig : checked_rig {
  backlog_rig() {
    if (detail::under_compute_sanitizer()) SKIP("compute-sanitizer runs one driver call at a time");
  }
};

}  // namespace

TEST_CASE("a thread that is stuck on one stream holds up no call on the others") {
  backlog_rig gpu;
  const subject pool{{GENERATE(kind::device, kind::pinned), GENERATE(true, false)}};
  CUstream stuck = gpu.stream();
  CUstream source = gpu.stream();
  CUstream a = gpu.stream();
  CUstream b = gpu.stream();
  pool.free(cpu, pool.allocate(cpu, 16 * MiB));
  // The queue can fill up under a launch, or under a call that the pool makes.
  const int launches_per_free = GENERATE(1, 2, 10'000);
  int launches = 0;
  const auto launch_and_free = [&] {
    gpu.busy(stuck, 0);
    if (++launches % launches_per_free != 0) return;
    void* const p = pool.allocate(source, 256);
    pool.record_use(p, stuck);
    pool.free(stuck, p);
  };
  gpu.block(stuck);
  const stuck_thread other{gpu, launch_and_free};

  for (int i = 0; i < 300; ++i) {
    void* const p = pool.allocate(i % 3 == 0 ? nullptr : a, 256 << i % 12);
    if (i % 5 == 0) pool.record_use(p, a);
    if (i % 7 == 0) pool.record_stream(p, a);
    pool.free(b, p);
    gpu.synchronize(a);
    gpu.synchronize(b);
  }
  CHECK(pool.statistics().allocations >= 300);
  CHECK(other.is_stuck());
}
