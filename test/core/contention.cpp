// Exhaustion while other threads keep going, in simulation. A hook in the driver plays the other thread, at
// the points where the pool holds no lock.
#include <core/simulated.hpp>
#include <functional>

using namespace cupool;
using namespace cupool::test;

namespace {

/// Runs `step` at every pause of a waiting thread.
class meanwhile {
 public:
  explicit meanwhile(std::function<void()> step) {
    step_ = std::move(step);
    step_();
    pause_ = std::exchange(detail::the_driver().api.pause, [] { pause_(), step_(); });
  }
  meanwhile(const meanwhile&) = delete;
  meanwhile& operator=(const meanwhile&) = delete;
  ~meanwhile() { detail::the_driver().api.pause = pause_; }

 private:
  static inline std::function<void()> step_;
  static inline void (*pause_)() = nullptr;
};

void use_briefly(simulator::machine& machine, const subject& pool, CUstream stream, std::size_t bytes) {
  void* const p = pool.allocate(stream, bytes);
  machine.keep_busy(stream, 1);
  machine.write(stream, p, bytes, 1);
  pool.free(stream, p);
}

void check_allocation(simulator::machine& machine, const subject& pool, std::size_t bytes) {
  CUstream stream = GENERATE(true, false) ? machine.create_stream() : nullptr;
  void* const p = pool.allocate(stream, bytes);
  machine.expect_unused(stream, p, bytes);
  pool.free(stream, p);
}

}  // namespace

TEST_CASE("an active stream does not keep a full pool from a dead stream's memory") {
  checked_machine machine;
  const subject pool{{kind::device, true}, capped_at(1024 * MiB)};
  CUstream dead = machine.create_stream();
  CUstream active = machine.create_stream();
  void* const small = pool.allocate(active, 256);
  void* const most = pool.allocate(cpu, 900 * MiB);
  for (int i = 0; i < 200; ++i) use_briefly(machine, pool, dead, 70 * MiB);
  machine.synchronize(dead);
  machine.destroy_stream(dead);
  const meanwhile other{[&] { use_briefly(machine, pool, active, 256); }};
  check_allocation(machine, pool, 64 * MiB);
  pool.free(active, small);
  pool.free(cpu, most);
}

TEST_CASE("a stream that keeps freeing one block does not keep its whole segment from a full pool") {
  checked_machine machine;
  const subject pool{{kind::device, true}, capped_at(1024 * MiB)};
  CUstream active = machine.create_stream();
  use_briefly(machine, pool, active, 1000 * MiB);
  const meanwhile other{[&] { use_briefly(machine, pool, active, 2 * MiB); }};
  check_allocation(machine, pool, 100 * MiB);
}

TEST_CASE("a full pool waits for the segment that another thread is getting") {
  checked_machine machine;
  const subject pool{{kind::device, true}, capped_at(64 * MiB)};
  detail::segment_store& store = detail::state_of(pool.pool())->store;
  store.begin_order(60 * MiB);
  int pauses = 0;
  const meanwhile other{[&] {
    if (++pauses == 5) store.end_order(60 * MiB);
  }};
  check_allocation(machine, pool, 8 * MiB);
}

TEST_CASE("a full device waits for the frees of a pool that has been destroyed") {
  simulator::machine_description description;
  description.gpus[0].memory = 64 * MiB;
  checked_machine machine{description};
  CUstream stream = machine.create_stream();
  machine.keep_busy(stream, 1000);
  use_briefly(machine, subject{{kind::device, true}}, stream, 64 * MiB);
  check_allocation(machine, subject{{kind::device, true}}, 64 * MiB);
  CHECK(!machine.is_busy(stream));
}
