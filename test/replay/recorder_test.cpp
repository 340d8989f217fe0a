#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <csignal>
#include <cupool/detail/base/text.hpp>
#include <cupool/scoped_resource.hpp>
#include <map>
#include <simulator/machine.hpp>

#include "replay/threaded_recording.hpp"

namespace {

using Catch::Matchers::ContainsSubstring;
using Catch::Matchers::Matches;
using cupool::device_memory_pool;
using cupool::device_memory_resource;
using cupool::replay::read_trace;
using cupool::simulator::machine;
using cupool::test::contents;

void use(const device_memory_resource& resource, std::size_t bytes) {
  resource.deallocate_sync(resource.allocate_sync(bytes), bytes);
}

void use_new_pool(std::size_t bytes) { use(device_memory_pool{}, bytes); }

struct recording : cupool::test::scratch_folder {
  recording() = default;
  recording(const recording&) = delete;
  recording& operator=(const recording&) = delete;
  ~recording() { cupool::stop_trace(); }

  /// The name of each trace in the folder, by its live peak.
  [[nodiscard]] std::map<std::uint64_t, std::string> traces() const {
    std::map<std::uint64_t, std::string> found;
    for (const auto& entry : std::filesystem::directory_iterator{path()}) {
      if (entry.path().extension() == ".csv")
        found[read_trace(entry.path()).live_peak] = entry.path().filename();
    }
    return found;
  }

  /// Runs a hidden case of this program as a new process under CUPOOL_TRACE. Returns what it wrote as errors.
  std::string run(const std::string& name, const std::string& trace, int expected_status = 0) {
    const std::string command = "cd '" + path() + "' && CUPOOL_TRACE='" + trace + "' exec '" +
                                std::filesystem::read_symlink("/proc/self/exe").string() + "' '" + name +
                                "' >/dev/null 2>errors";
    CHECK(std::system(command.c_str()) == expected_status);  // NOLINT(bugprone-command-processor)
    return contents(path("errors"));
  }

  const std::string file = path("job.csv");
};

}  // namespace

// Hidden cases: the programs that other cases run.

TEST_CASE("two pools", "[.]") {
  const machine gpu;
  use_new_pool(100);
  REQUIRE(::chdir("..") == 0);
  use_new_pool(200);
}

TEST_CASE("killed", "[.]") {
  const machine gpu;
  const device_memory_resource resource;
  for (int i = 0; i < 1000; ++i) REQUIRE(resource.allocate_sync(100) != nullptr);
  std::raise(SIGKILL);
}

TEST_CASE("full disk", "[.]") {
  std::signal(SIGXFSZ, SIG_IGN);
  const rlimit limit{1000, 1000};
  REQUIRE(::setrlimit(RLIMIT_FSIZE, &limit) == 0);
  const machine gpu;
  const device_memory_resource resource;
  use(resource, 100);
  errno = EDOM;
  for (int i = 0; i < 100; ++i) use(resource, 100);
  CHECK(errno == EDOM);
}

TEST_CASE("forks before CUDA starts", "[.]") {
  cupool::start_trace("job.csv");
  const pid_t child = ::fork();
  if (child != 0) REQUIRE(::waitpid(child, nullptr, 0) == child);
  const machine gpu;
  use_new_pool(child == 0 ? 200 : 100);
  if (child == 0) ::_exit(0);
}

TEST_CASE_METHOD(recording, "a trace has RMM's columns, and a row for each allocation, free and failure") {
  const machine gpu;
  cupool::memory_pool_properties capped;
  capped.max_pool_size = 1U << 26U;
  const device_memory_resource resource{device_memory_pool{capped}};
  use(resource, 1);
  cupool::start_trace(file);
  void* const block = resource.allocate(cudaStream_t{}, 1000);
  CHECK_THROWS_AS(resource.allocate_sync(1U << 27U), cupool::out_of_memory);
  resource.deallocate(cudaStreamPerThread, block, 1000);
  use(resource, 0);
  cupool::stop_trace();
  use(resource, 1);

  const std::string start = std::to_string(::gettid()) + R"(,\d\d:\d\d:\d\d\.\d{6},)";
  const std::string address = cupool::detail::readable_address(block);
  const std::string expected = "Thread,Time,Action,Pointer,Size,Stream,Scope\n" +                //
                               start + "allocate," + address + ",1000,0x1,\n" +                  //
                               start + "allocate failure,0x0,134217728,0xffffffffffffffff,\n" +  //
                               start + "free," + address + ",1000,0x2,\n";
  CHECK_THAT(contents(file), Matches(expected));
}

TEST_CASE_METHOD(recording, "a trace gives each block its scope, whose name stays text") {
  const machine gpu;
  const std::string name = GENERATE("query 17", "=1+1", "a,\"b\"\r\nc;d", "<script>/\\", "\u65e5\u672c");
  const cupool::scoped_resource tenant{device_memory_pool{}, "tenant"};
  cupool::start_trace(file);
  for (int i = 0; i < 2; ++i) use(cupool::scoped_resource{tenant, name}, 1000);
  use(cupool::scoped_resource{tenant.pool(), name}, 1000);
  CHECK_THROWS_AS(use(cupool::scoped_resource{tenant, "refused", 0}, 1000), cupool::out_of_memory);
  cupool::stop_trace();

  CHECK_THAT(contents(file), Matches(R"(Thread.*\n(.*,allocate,.*,"/[^;\r\n]*"\n.*,free,.*,\n){3})"));
  const auto trace = read_trace(file);
  REQUIRE(trace.events.size() == 6);
  const auto& inner = trace.scopes.at(trace.scope_of(2));
  CHECK((inner.name == name && trace.scopes.at(inner.parent).name == "tenant"));
  CHECK(trace.scope_of(4) != trace.scope_of(2));
}

TEST_CASE("every event of many threads is recorded, in an order that can be replayed") {
  machine gpu;
  cupool::test::check_threaded_recording(
      {gpu.create_stream(), gpu.create_stream(), gpu.create_stream(), gpu.create_stream()});
}

TEST_CASE_METHOD(recording, "tracing can start and stop while other threads allocate") {
  const machine gpu;
  const device_memory_resource resource{device_memory_pool{}};
  std::atomic<bool> done{false};
  std::thread worker{[&] {
    while (!done) use(resource, 100);
  }};
  for (int i = 0; i < 50; ++i) {
    cupool::start_trace(file);
    use(resource, 100);
    cupool::stop_trace();
    CHECK(read_trace(file).allocations >= 1);
  }
  done = true;
  worker.join();
}

TEST_CASE_METHOD(recording, "CUPOOL_TRACE records an unchanged program, each pool in a file of its own") {
  const std::string errors = run("two pools", "job.csv");
  REQUIRE(traces().size() == 2);
  CHECK(traces().at(100) == "job.csv");
  CHECK_THAT(traces().at(200), Matches(R"(job\.pid\d+\.pool\d+\.csv)"));
  CHECK_THAT(errors, ContainsSubstring(traces().at(200)));
}

TEST_CASE_METHOD(recording, "processes that run side by side stay apart") {
  const machine gpu;
  cupool::start_trace(file);
  use_new_pool(300);
  run("two pools", file);
  use_new_pool(400);
  CHECK(traces().size() == 4);
  CHECK(traces().at(300) == "job.csv");
}

TEST_CASE_METHOD(recording, "a forked child traces into files of its own") {
  run("forks before CUDA starts", "");
  CHECK(traces().size() == 2);
  CHECK(traces().at(100) == "job.csv");
}

TEST_CASE_METHOD(recording, "an earlier file of the trace's name is kept") {
  const machine gpu;
  for (const std::size_t bytes : {100U, 200U, 300U}) {
    cupool::start_trace(file);
    use_new_pool(bytes);
  }
  CHECK(traces() ==
        std::map<std::uint64_t, std::string>{{100, "job.old.csv"}, {200, "job.old-2.csv"}, {300, "job.csv"}});
}

TEST_CASE_METHOD(recording, "a killed program's trace has every row") {
  run("killed", file, SIGKILL);
  CHECK(read_trace(file).unfreed_blocks == 1000);
}

TEST_CASE_METHOD(recording, "a failed write ends the trace with one message, and the program goes on") {
  CHECK_THAT(run("full disk", file), Matches("cupool: cannot trace to .*; this pool's trace ends here\n"));
  CHECK(read_trace(file).events.size() > 5);
}

TEST_CASE_METHOD(recording,
                 "a path that cannot be traced to throws from the call, and warns from the variable") {
  CHECK_THROWS_AS(cupool::start_trace(path("absent/job.csv")), std::system_error);
  CHECK_THROWS_AS(cupool::start_trace(""), std::system_error);
  std::filesystem::create_symlink(write("precious", "kept"), path("link"));
  CHECK_THROWS_WITH(cupool::start_trace(path("link")), ContainsSubstring("not a regular file"));
  CHECK(contents(path("link")) == "kept");
  CHECK_THAT(run("two pools", "absent/job.csv"),
             Matches("cupool: cannot trace to .*; CUPOOL_TRACE is ignored\n"));
}

TEST_CASE_METHOD(recording, "many pools do not use up the descriptors") {
  const auto descriptors = [] {
    return std::distance(std::filesystem::directory_iterator{"/proc/self/fd"}, {});
  };
  const machine gpu;
  const auto before = descriptors();
  cupool::start_trace(file);
  use_new_pool(1);
  const device_memory_resource lasting{device_memory_pool{}};
  for (std::size_t bytes = 2; bytes < 100; ++bytes) {
    use_new_pool(bytes);
    use(lasting, 1000);
  }
  CHECK(descriptors() < before + 40);
  CHECK(cupool::stop_trace().size() == 100);
  CHECK(descriptors() == before);
  CHECK(read_trace(path(traces().at(1000))).allocations == 98);
}
