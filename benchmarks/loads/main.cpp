// A query server and loads on many streams, for the allocators that can grow. The names are load/contender.
// Takes Google Benchmark's flags, and fails if any data is wrong. In the environment, CUPOOL_SERVER_QUERIES
// and CUPOOL_CHURN_SECONDS set the length of a run.
#include <benchmark/benchmark.h>

#include <cstdio>
#include <cstdlib>
#include <set>

#include "measure.hpp"

namespace cupool::loads {
namespace {

struct entry {
  load what;
  std::set<std::string> contenders;
};

double setting(const std::string& variable, double usual) {
  constexpr int most = 10'000'000;
  const char* const text = std::getenv(variable.c_str());
  if (text == nullptr) return usual;
  char* end = nullptr;
  const double value = std::strtod(text, &end);
  if (*end == '\0' && value > 0 && value <= most) return value;
  throw std::invalid_argument{variable + " is \"" + text + "\": give a number above 0, up to " +
                              std::to_string(most)};
}

std::vector<entry> all_entries() {
  const auto queries = static_cast<unsigned>(setting("CUPOOL_SERVER_QUERIES", 8000));
  const seconds length{setting("CUPOOL_CHURN_SECONDS", 1.5)};
  const std::set<std::string> for_server{"driver_pool", "pages", "plain", "cudaMallocAsync", "RMM pool"};
  const std::set<std::string> for_streams{"driver_pool", "pages", "cudaMallocAsync"};
  return {
      {query_server("server with no limit", queries, shortage::none), for_server},
      {query_server("server under a limit", queries, shortage::limit), for_server},
      {query_server("server on a full card", queries, shortage::full_card), for_server},
      {churn("churn on 8 streams", 8, 1, length), for_streams},
      {churn("churn on 8 threads", 8, 8, length), for_streams},
      {churn("churn on 12 streams", 12, 1, length), for_streams},
      {churn("churn on 12 threads", 12, 12, length), for_streams},
      {taking_turns("2 streams take turns"), for_streams},
      {behind_a_gate("6 streams behind a gate"), for_streams},
  };
}

void add_benchmark(const load& what, const programs::contender& who, bool& failed) {
  const auto body = [what, who, &failed](benchmark::State& state) {
    for ([[maybe_unused]] auto once : state) {
      try {
        for (const auto& [name, value] : measure(what, who)) state.counters[name] = value;
      } catch (const std::exception& error) {
        state.SkipWithError(error.what());
        failed = true;
      }
    }
  };
  auto* const added = benchmark::RegisterBenchmark((what.name + "/" + who.name).c_str(), body);
  added->UseRealTime()->Iterations(1)->Unit(benchmark::kMillisecond);
}

}  // namespace
}  // namespace cupool::loads

int main(int argc, char** argv) try {
  using namespace cupool::loads;
  benchmark::Initialize(&argc, argv);
  // A kernel that is loaded at its first launch would wait at the gate, or find the card full.
  setenv("CUDA_MODULE_LOADING", "EAGER", 1);
  bool failed = false;
  const std::vector<cupool::programs::contender> contenders = cupool::programs::all_contenders();
  for (const entry& each : all_entries()) {
    for (const auto& who : contenders) {
      if (each.what.short_by == shortage::limit && who.make_limited == nullptr) continue;
      if (each.contenders.count(who.name) != 0) add_benchmark(each.what, who, failed);
    }
  }

  cudaDeviceProp gpu{};
  if (cudaSetDevice(0) != cudaSuccess || cudaGetDeviceProperties(&gpu, 0) != cudaSuccess) {
    std::puts("skipped: no GPU");
    return 4;
  }
  benchmark::AddCustomContext("gpu", gpu.name);
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return failed ? 1 : 0;
} catch (const std::invalid_argument& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
