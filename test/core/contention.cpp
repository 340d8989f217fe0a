// Exhaustion while other threads keep going, in simulation. A hook in the driver plays the other thread, at
// the points where the pool holds no lock.
#include <atomic>
#include <core/probe.hpp>
#include <core/simulated.hpp>
#include <functional>
#include <src/driver/plain_calls.hpp>
#include <src/driver/virtual_memory.hpp>
#include <thread>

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

/// Leaves a pool only `room` to grow.
class full_card {
 public:
  explicit full_card(std::size_t room)
      : ballast_{detail::allocate_on_device(detail::read_device_memory().free - room)} {}
  full_card(const full_card&) = delete;
  full_card& operator=(const full_card&) = delete;
  ~full_card() { detail::try_free_on_device(ballast_); }

 private:
  std::uintptr_t ballast_;
};

/// From the start, so that the driver knows the limit too, or only later.
subject limited_to(std::size_t limit) {
  subject made{{kind::device, true}, capped_at(GENERATE(true, false) ? limit : 0)};
  made.pool().set_max_pool_size(limit);
  return made;
}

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
  const subject pool = limited_to(1024 * MiB);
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

TEST_CASE("a stream that keeps freeing one large block does not keep its memory from a full pool") {
  checked_machine machine;
  const subject pool = limited_to(1024 * MiB);
  CUstream active = machine.create_stream();
  use_briefly(machine, pool, active, 1000 * MiB);
  const meanwhile other{[&] { use_briefly(machine, pool, active, 2 * MiB); }};
  check_allocation(machine, pool, 100 * MiB);
}

TEST_CASE("streams that keep freeing do not keep a full pool from a dead stream's memory") {
  checked_machine machine;
  const subject pool = limited_to(1024 * MiB);
  std::vector<void*> small(1024);
  for (void*& block : small) block = pool.allocate(cpu, 256);
  const std::size_t rest = 1024 * MiB - pool.statistics().live_bytes - pool.statistics().cached_bytes;
  const full_card no_margin{992 * MiB};
  CUstream dead = machine.create_stream();
  for (int i = 0; i < 200; ++i) use_briefly(machine, pool, dead, MiB);
  machine.destroy_stream(dead);
  const meanwhile others{[&] {
    if (small.size() == 1) return;
    CUstream newcomer = machine.create_stream();
    machine.keep_busy(newcomer, 1);
    pool.free(newcomer, small.back());
    small.pop_back();
  }};
  check_allocation(machine, pool, rest);
  CHECK(machine.calls("cuCtxSynchronize") == 1);
  CHECK(small.size() > 512);  // It did not just wait for them to run out.
  for (void* block : small) pool.free(cpu, block);
}

TEST_CASE("a stream that keeps freeing one block does not keep its whole segment from a full pool") {
  checked_machine machine;
  const subject pool = limited_to(64 * MiB);
  CUstream active = machine.create_stream();
  use_briefly(machine, pool, active, MiB);
  const full_card no_margin{32 * MiB};
  int steps = 0;
  const meanwhile other{[&] { ++steps, use_briefly(machine, pool, active, 256); }};
  check_allocation(machine, pool, 64 * MiB - 512 * KiB);
  CHECK(steps < 10);
}

TEST_CASE("a pool with a limit does not put finished memory behind the work of the stream that returns it") {
  checked_machine machine;
  const subject pool = limited_to(1024 * MiB);
  CUstream stream = machine.create_stream();
  for (int i = 0; i < 2; ++i) use_briefly(machine, pool, stream, 10 * MiB);
  machine.synchronize(stream);
  inside(pool, [](auto& cache) CUPOOL_LOCKED {
    for (detail::stream_heap& item : cache.heaps.all()) detail::poll_fences(item);
  });
  REQUIRE(pool.statistics().cached_bytes == 10 * MiB);
  machine.keep_busy(stream, 1000);
  void* const other_size = pool.allocate(stream, 9 * MiB);
  REQUIRE(pool.statistics().cached_bytes == 0);
  void* const rest = pool.allocate(cpu, 900 * MiB);
  pool.trim();
  CHECK(machine.is_busy(stream));
  pool.free(cpu, rest);
  pool.free(stream, other_size);
}

TEST_CASE("a full pool waits for the segment that another thread is getting") {
  checked_machine machine;
  const subject pool = limited_to(64 * MiB);
  std::optional<detail::segment_store::transit> in_transit;
  inside(pool, [&](auto& cache) CUPOOL_LOCKED { in_transit.emplace(cache.store, 60 * MiB); });
  int pauses = 0;
  const meanwhile other{[&] {
    if (++pauses == 5) inside(pool, [&](auto&) CUPOOL_LOCKED { in_transit.reset(); });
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

TEST_CASE(
    "a recorded stream whose capture ends during a free is not touched again until the device is idle") {
  checked_machine machine;
  const subject pool{{kind::device, true}};
  CUstream owner = machine.create_stream();
  CUstream recorded = machine.create_stream();
  const auto use_and_free = [&] {
    void* const p = pool.allocate(cpu, MiB);
    machine.expect_unused(nullptr, p, MiB);
    machine.keep_busy(recorded, 100);
    machine.write(recorded, p, MiB, 1);
    pool.record_stream(p, recorded);
    return p;
  };
  void* const first = use_and_free();
  machine.begin_capture(recorded);

  // The other thread ends the capture after the free's tenth look at it.
  static std::function<void()> each_look;
  static auto* const is_capturing = detail::driver().stream_is_capturing.function;
  int looks = 0;
  each_look = [&] {
    if (++looks == 10) machine.destroy_graph(machine.end_capture(recorded));
  };
  detail::the_driver().api.stream_is_capturing.function = [](CUstream stream, CUstreamCaptureStatus* status) {
    return each_look(), is_capturing(stream, status);
  };
  pool.free(owner, first);
  detail::the_driver().api.stream_is_capturing.function = is_capturing;
  REQUIRE(looks >= 10);

  const auto records_in_a_free = [&] {
    void* const p = use_and_free();
    const std::uint64_t before = machine.calls("cuEventRecord");
    pool.free(cpu, p);
    return machine.calls("cuEventRecord") - before;
  };
  CHECK(machine.calls("cuGraphRetainUserObject") == 0);
  CHECK(records_in_a_free() == 0);
  CHECK(pool.drains());
  CHECK(records_in_a_free() == 1);
}

TEST_CASE("a full pool waits for a fence that another thread has yet to record, and not for the device") {
  checked_machine machine;
  const subject pool = limited_to(64 * MiB);
  CUstream stream = machine.create_stream();
  void* const p = pool.allocate(cpu, 64 * MiB);
  machine.keep_busy(stream, 100);
  machine.write(stream, p, 64 * MiB, 1);

  std::thread waiter;
  std::atomic<bool> waiting{false};
  const meanwhile at_each_pause{[&] { waiting = true; }};
  waiting = false;
  machine.before_blocking_calls([&] {
    machine.before_blocking_calls({});
    waiter = std::thread{[&] {
      void* const next = pool.allocate(cpu, 64 * MiB);
      machine.expect_unused(nullptr, next, 64 * MiB);
      pool.free(cpu, next);
      waiting = true;
    }};
    while (!waiting) std::this_thread::yield();
  });
  pool.free(stream, p);
  waiter.join();
  CHECK(machine.calls("cuCtxSynchronize") == 0);
}

TEST_CASE("an address that the driver hands out again while it is being freed belongs to its new block") {
  checked_machine machine;
  const subject pool{{kind::device, false}};
  CUstream stream = machine.create_stream();
  void* const p = pool.allocate(stream, MiB);
  const std::uint64_t frees = machine.calls("cuMemFreeAsync");
  void* next = nullptr;
  machine.before_blocking_calls([&] {
    if (machine.calls("cuMemFreeAsync") == frees) return;
    machine.before_blocking_calls({});
    std::thread{[&] {
      next = pool.allocate(stream, 256);
      CHECK(pool.pool().snapshot().segments.size() == 1);
      pool.free(stream, next);
    }}.join();
  });
  pool.free(stream, p);
  CHECK(next == p);
  CHECK(pool.drains());
}

TEST_CASE("the simulated driver refuses a call that can block from a thread that holds a pool's mutex") {
  simulator::machine machine;
  const subject pool{{kind::device, true}};
  inside(pool, [](auto&) { detail::driver().stream_synchronize(CU_STREAM_LEGACY); });
  CHECK(machine.take_violations() ==
        std::vector<std::string>{"cuStreamSynchronize, which can block, was called under a pool's mutex"});
}

TEST_CASE("a full pool waits for a free that reached its stream after another thread's later fence") {
  checked_machine machine;
  const subject pool{{kind::device, false}, capped_at(64 * MiB)};
  CUstream stream = machine.create_stream();
  void* const large = pool.allocate(stream, 48 * MiB);
  void* const small = pool.allocate(stream, 256);
  machine.before_blocking_calls([&] {
    machine.before_blocking_calls({});
    std::thread{[&] { pool.record_use(small, stream); }}.join();
    machine.keep_busy(stream, 1000);
  });
  pool.free(stream, large);
  check_allocation(machine, pool, 48 * MiB);
  pool.free(stream, small);
}

TEST_CASE("a busy stream that grows does not make a limited pool's idle memory wait for it") {
  checked_machine machine;
  const subject pool = limited_to(96 * MiB);
  CUstream idle = machine.create_stream();
  CUstream busy = machine.create_stream();
  use_briefly(machine, pool, idle, 64 * MiB);
  machine.synchronize(idle);
  machine.keep_busy(busy, 100'000);
  void* const small = pool.allocate(busy, 2 * MiB);
  check_allocation(machine, pool, 64 * MiB);
  CHECK(machine.is_busy(busy));
  pool.free(busy, small);
}

TEST_CASE("no other thread takes the free memory that a miss is mapping pages above") {
  checked_machine machine;
  const subject pool{on_pages};
  CUstream stream = machine.create_stream();
  pool.free(stream, pool.allocate(stream, 64 * MiB));

  void* meanwhile = nullptr;
  bool has_met = false;
  const std::size_t pages = machine.count().pages;
  machine.before_blocking_calls([&] {
    if (machine.count().pages != pages && !std::exchange(has_met, true))
      meanwhile = pool.allocate(stream, 64 * MiB);
  });
  void* const block = pool.allocate(stream, 128 * MiB);
  machine.before_blocking_calls({});
  CHECK(meanwhile == static_cast<char*>(block) + 128 * MiB);
  CHECK(pool.statistics().reserved_bytes == 192 * MiB);
  for (void* live : {block, meanwhile}) pool.free(stream, live);
}

TEST_CASE("a miss takes nothing from a heap that has become a graph's while its mutex was released") {
  checked_machine machine;
  const subject pool{on_pages};
  CUstream asking = machine.create_stream(), brief = machine.create_stream(),
           capturing = machine.create_stream();
  void* const elsewhere = pool.allocate(cpu, 16 * MiB);
  void* const kept = pool.allocate(brief, 4 * KiB);
  machine.keep_busy(capturing, 100);
  pool.free(capturing, pool.allocate(capturing, 512 * MiB));
  pool.pool().set_attribute(attributes::release_threshold, 256 * MiB);
  machine.synchronize_all();

  void* scratch = nullptr;
  CUgraph graph = nullptr;
  bool has_met = false;
  const std::uint64_t before = machine.calls("cuMemUnmap");
  machine.before_blocking_calls([&] {
    if (machine.calls("cuMemUnmap") == before || std::exchange(has_met, true)) return;
    machine.keep_busy(brief, 50);
    pool.free(brief, pool.allocate(brief, 4 * KiB));
    machine.destroy_stream(brief);
    pool.record_use(elsewhere, machine.create_stream());  // The same handle, which retires the heap.
    machine.synchronize_all();
    static_cast<void>(pool.statistics());
    machine.begin_capture(capturing);
    machine.write(capturing, scratch = pool.allocate(capturing, 4 * KiB), 4 * KiB, 1);
    pool.free(capturing, scratch);
    graph = machine.end_capture(capturing);
  });
  void* const block = pool.allocate(asking, 4 * KiB);
  machine.before_blocking_calls({});
  REQUIRE(graph != nullptr);
  CHECK(block != scratch);
  machine.destroy_graph(graph);
  for (void* live : {block, kept, elsewhere}) pool.free(asking, live);
}

TEST_CASE("a block that could not be carried after all leaves no page mapped twice") {
  checked_machine machine;
  const subject pool{on_pages, capped_at(1024 * MiB)};
  CUstream stream = machine.create_stream();
  void* const below = pool.allocate(stream, 17 * MiB);
  void* block = pool.allocate(stream, 400 * MiB);
  void* const above = pool.allocate(stream, 100 * MiB);
  bool has_met = false;
  const std::uint64_t before = machine.calls("cuMemMap");
  machine.before_blocking_calls([&] {
    if (machine.calls("cuMemMap") != before && !std::exchange(has_met, true))
      pool.record_stream(block, stream);
  });
  CHECK(!pool.resize(stream, block, 400 * MiB, 450 * MiB));
  machine.before_blocking_calls({});
  for (void* live : {below, block, above}) pool.free(stream, live);
  machine.synchronize(stream);
  REQUIRE(pool.access().charge(1024 * MiB));  // It releases what it can without a wait.
  CHECK(machine.count().page_bytes == 0);
  pool.access().discharge(1024 * MiB);
}
