// The life of a process. Each scenario needs a process of its own: `scenario <name>`.
#include <sys/wait.h>
#include <unistd.h>
#include <src/base/surroundings.hpp>

#include <core/rig.hpp>
#include <core/subject.hpp>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <optional>
#include <thread>

using namespace cupool;
using namespace cupool::test;

namespace {

void require(bool condition, const char* text, int line) {
  if (condition) return;
  std::fprintf(stderr, "line %d: not true: %s\n", line, text);
  _exit(1);
}
#define REQUIRE(...) require(static_cast<bool>(__VA_ARGS__), #__VA_ARGS__, __LINE__)

template <class Call>
std::string cuda_error_of(Call call) {
  try {
    call();
  } catch (const cuda_error& error) {
    return error.what();
  }
  return {};
}

bool says(const std::string& message, const char* text) { return message.find(text) != std::string::npos; }

/// Never destroyed: the scenarios look at what happens during exit.
rig& gpu() {
  static rig* const instance = new rig;
  return *instance;
}

void round_trip(const subject& pool, CUstream stream) {
  for (CUstream from : {stream, CUstream{}}) {
    for (const std::size_t bytes : {MiB, 5 * MiB}) {
      void* const p = pool.allocate(from, bytes);
      gpu().write(stream, p, bytes, 5);
      gpu().expect(stream, p, bytes, 5);
      pool.free(stream, p);
    }
  }
}

/// A pool and a block of it, in a global or a thread-local.
struct holder {
  std::optional<subject> pool;
  void* block = nullptr;
  bool dies_at_exit = false;

  void fill(bool at_exit) {
    dies_at_exit = at_exit;
    block = pool.emplace(variant{kind::device, true}).allocate(CU_STREAM_LEGACY, MiB);
  }

  ~holder() {
    if (!pool) return;
    const std::uint64_t calls = gpu().driver_calls();
    pool->free(CU_STREAM_LEGACY, block);
    if (!dies_at_exit) {
      REQUIRE(pool->drains());
      return;
    }
    REQUIRE(says(cuda_error_of([&] { (void)pool->allocate(cpu, 8); }), "after exit has begun"));
    REQUIRE(pool->statistics().reserved_bytes == 0);
    pool.reset();
    REQUIRE(gpu().driver_calls() == calls);
  }
};

holder global;

void globals() {
  global.fill(true);
  static holder constructed_after_cuda_started;
  constructed_after_cuda_started.fill(true);
  std::thread{[] {
    gpu().adopt_thread();
    thread_local holder local;
    local.fill(false);
  }}.join();
  round_trip(subject{detail::sliced_resource{device_memory_resource{}}}, gpu().stream());
}

void forked_child() {
  std::optional<subject> pool{variant{kind::device, true}};
  CUstream stream = gpu().stream();
  pool->earn_allowance(stream);
  void* const p = pool->allocate(stream, 256);
  gpu().write(stream, p, 256, 1);
  const pid_t child = fork();
  if (child == 0) {
    const std::uint64_t calls = gpu().driver_calls();
    pool->free(stream, p);
    REQUIRE(says(cuda_error_of([&] { (void)pool->allocate(stream, 256); }), "forked"));
    REQUIRE(says(cuda_error_of([] { device_memory_pool{}; }), "forked"));
    REQUIRE(says(cuda_error_of([&] { pool->trim(); }), "forked"));
    pool.reset();
    _exit(gpu().driver_calls() == calls ? 0 : 1);
  }
  int status = -1;
  REQUIRE(waitpid(child, &status, 0) == child && status == 0);
  gpu().expect(stream, p, 256, 1);
  pool->free(stream, p);
  REQUIRE(gpu().faults().empty() && pool->drains());
}

/// In the child, the forking thread has the process's id, but its end is not the start of exit.
void fork_from_worker() {
  pid_t child = 0;
  std::thread{[&] {
    child = fork();
    if (child != 0) return;
    if (!rig::available()) _exit(4);
    gpu();
    static const subject pool{{kind::device, true}};
    round_trip(pool, gpu().stream());
    std::thread{[forker = pthread_self()] {
      pthread_join(forker, nullptr);
      gpu().adopt_thread();
      round_trip(pool, gpu().stream());
      _exit(gpu().faults().empty() && pool.drains() ? 0 : 1);
    }}.detach();
  }}.join();
  int status = -1;
  REQUIRE(waitpid(child, &status, 0) == child && WIFEXITED(status));
  _exit(WEXITSTATUS(status));
}

void device_reset() {
  for (const variant which :
       {variant{kind::device, true}, variant{kind::device, false}, variant{kind::pinned, true}}) {
    const subject pool{which};
    std::optional<subject> ended_after_reset{which};
    for (const bool runtime_first : {true, false}) {
      CUstream stream = gpu().stream();
      pool.earn_allowance(stream);
      round_trip(pool, stream);
      round_trip(pool, CU_STREAM_LEGACY);
      if (ended_after_reset) round_trip(*ended_after_reset, stream);
      void* const survivor = pool.allocate(stream, MiB);
      gpu().write(stream, survivor, MiB, 9);
      REQUIRE(gpu().faults().empty());
      gpu().reset_device();

      if (runtime_first) gpu().restart_device();
      pool.free(CU_STREAM_LEGACY, pool.allocate(CU_STREAM_LEGACY, 8 * MiB));
      ended_after_reset.reset();
      if (!runtime_first) gpu().restart_device();
      stream = gpu().stream();
      round_trip(pool, stream);
      gpu().expect(stream, survivor, MiB, 9);
      pool.free(stream, survivor);
      REQUIRE(gpu().faults().empty());
      REQUIRE(pool.drains());
    }
  }
}

/// The same reset destroys plain allocations, and their addresses pass to others.
void reset_of_plain_pools() {
  setenv("CUPOOL_BACKING", "plain", 1);
  for (const kind memory : {kind::device, kind::pinned, kind::managed}) {
    std::optional<subject> pool{variant{memory, true}};
    const subject old_default{detail::sliced_resource{device_memory_resource{}}};
    void* const lost = pool->allocate(cpu, MiB);
    pool->free(cpu, pool->allocate(cpu, MiB));
    old_default.free(cpu, old_default.allocate(cpu, MiB));
    gpu().reset_device();
    gpu().restart_device();
    REQUIRE(says(cuda_error_of([&] { (void)pool->allocate(cpu, MiB); }), "device reset"));

    const subject fresh{{memory, true}};
    CUstream stream = gpu().stream();
    void* const block = fresh.allocate(stream, MiB);
    gpu().write(stream, block, MiB, 9);
    pool->free(cpu, lost);
    REQUIRE(pool->drains() && old_default.drains());
    pool.reset();
    gpu().expect(stream, block, MiB, 9);
    fresh.free(stream, block);
    round_trip(subject{detail::sliced_resource{device_memory_resource{}}}, stream);
    REQUIRE(gpu().faults().empty() && fresh.drains() && default_device_pool() != old_default.pool());
  }
  unsetenv("CUPOOL_BACKING");
}

void sticky_error() {
  const subject pool{{kind::device, true}, capped_at(64 * MiB)};
  CUstream stream = gpu().stream();
  CUstream other = gpu().stream();
  void* const p = pool.allocate(stream, 32 * MiB);
  void* const q = pool.allocate(stream, 16 * MiB);
  gpu().busy(other);
  pool.free(other, q);
  gpu().raise_sticky_error();
  pool.free(stream, p);
  REQUIRE(says(cuda_error_of([&] { (void)pool.allocate(other, 64 * MiB); }), "failed"));
  REQUIRE(says(cuda_error_of([&] { pool.trim(); }), "failed"));
  REQUIRE(pool.statistics().live_bytes == 0);
}

void first_call_in_capture() {
  CUstream stream = gpu().stream();
  CUstream other = gpu().stream();
  gpu().begin_capture(stream);
  const subject pool{detail::sliced_resource{device_memory_resource{}}};
  void* const p = pool.allocate(stream, MiB);
  gpu().write(stream, p, MiB, 1);
  std::thread{[&] {
    const subject pinned{detail::sliced_resource{pinned_memory_resource{}}};
    pinned.free(other, pinned.allocate(cpu, MiB));
    pool.free(other, pool.allocate(other, MiB));
    REQUIRE(pool.statistics().live_bytes == MiB);
  }}.join();
  gpu().expect(stream, p, MiB, 1);
  pool.free(stream, p);
  const rig::graph captured = gpu().end_capture(stream);
  REQUIRE(captured.handle != nullptr);
  gpu().launch(gpu().instantiate(captured), stream);
  REQUIRE(gpu().faults().empty());
}

/// Only the first such exit of a process can hang the driver.
void thread_exit() {
  const subject pool{{kind::device, true}};
  pool.free(CU_STREAM_LEGACY, pool.allocate(CU_STREAM_LEGACY, MiB));
  gpu().synchronize(CU_STREAM_LEGACY);
  void* const first = pool.allocate(CU_STREAM_PER_THREAD, 8 * MiB);
  gpu().busy(CU_STREAM_PER_THREAD);
  std::thread{[&] {
    gpu().adopt_thread();
    pool.free(CU_STREAM_LEGACY, first);
    void* const second = pool.allocate(CU_STREAM_PER_THREAD, 8 * MiB);
    gpu().busy(CU_STREAM_PER_THREAD);
    gpu().write(CU_STREAM_PER_THREAD, second, 8 * MiB, 1);
    pool.free(CU_STREAM_PER_THREAD, second);
  }}.join();
  REQUIRE(gpu().faults().empty());
}

/// For compute-sanitizer to find.
void misuse(bool after_free) {
  const subject pool{{kind::device, true}};
  CUstream stream = gpu().stream();
  void* const p = pool.allocate(stream, 100);
  if (after_free) {
    pool.free(stream, p);
    gpu().synchronize(stream);
    gpu().expect(stream, p, 1, 0);
  } else {
    gpu().write(stream, p, 101, 0);
  }
  std::puts(gpu().faults().c_str());
}

unique_buffer<char> freed_at_exit;

[[gnu::noinline]] void lose_a_block(const subject& pool, CUstream stream) {
  gpu().write(stream, pool.allocate(stream, 1000), 1001, 1);
}

/// Its exit prints one overrun, and one leak of two blocks. A forked child's prints nothing.
void checks_at_exit() {
  memory_pool_properties properties;
  properties.checks = true;
  const subject pool{{kind::device, true}, properties};
  freed_at_exit = unique_buffer<char>{CU_STREAM_LEGACY, pool.pool(), MiB};
  CUstream stream = gpu().stream();
  gpu().busy(stream);
  for (volatile int left = 2; left > 0; left = left - 1) lose_a_block(pool, stream);
  const pid_t child = fork();
  if (child == 0) std::exit(0);
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child && status == 0);
}

/// For a profiler to see.
void ranges() {
  const subject pool{{kind::device, true}, capped_at(64 * MiB)};
  CUstream stream = gpu().stream();
  void* const all = pool.allocate(stream, 64 * MiB);
  gpu().busy(stream);
  pool.free(stream, all);
  pool.free(cpu, pool.allocate(cpu, 64 * MiB));
  pool.earn_allowance(stream);
  pool.trim();
}

void no_driver() {
  for (int tries = 0; tries < 2; ++tries) {
    const std::string message = cuda_error_of([] { device_memory_resource{}; });
    REQUIRE(says(message, "cannot load the CUDA driver") || says(message, "cuInit failed"));
  }
  REQUIRE(!managed_memory_pool::is_supported());
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, void (*)()> scenarios{{"globals", globals},
                                                    {"fork", forked_child},
                                                    {"fork-from-worker", fork_from_worker},
                                                    {"reset", device_reset},
                                                    {"reset-plain", reset_of_plain_pools},
                                                    {"sticky-error", sticky_error},
                                                    {"first-call-in-capture", first_call_in_capture},
                                                    {"thread-exit", thread_exit},
                                                    {"overrun", [] { misuse(false); }},
                                                    {"use-after-free", [] { misuse(true); }},
                                                    {"checks-at-exit", checks_at_exit},
                                                    {"ranges", ranges},
                                                    {"no-driver", no_driver}};
  REQUIRE(argc == 2 && scenarios.count(argv[1]) == 1);
  const auto run = scenarios.at(argv[1]);
  if (run != no_driver && run != fork_from_worker) {
    if (!rig::available()) return std::puts("skipped: no GPU"), 4;
    gpu();
  }
  run();
  // The scenarios' pools leave their backing to the environment.
  if (std::getenv("CUPOOL_BACKING") != nullptr && run != sticky_error && !detail::under_compute_sanitizer())
    REQUIRE(device_memory_pool{}.backing() == backing::pages);
  return 0;
}
