// Time for one allocate and free, for every contender on every workload. The names are workload/contender.
// Takes Google Benchmark's flags, then optionally a folder of traces.
#include <benchmark/benchmark.h>
#include <dlfcn.h>

#include <cstdio>
#include <filesystem>

#include "measure.hpp"

namespace cupool::bench {
namespace {

void load_peers(std::vector<contender>& all) {
  namespace fs = std::filesystem;
  for (const fs::directory_entry& entry :
       fs::directory_iterator{fs::read_symlink("/proc/self/exe").parent_path()}) {
    if (entry.path().filename().string().rfind("peer_", 0) != 0) continue;
    if (void* const module = dlopen(entry.path().c_str(), RTLD_NOW)) {
      reinterpret_cast<decltype(&add_peers)>(dlsym(module, "add_peers"))(all);
    } else {
      std::fprintf(stderr, "left out: %s\n", dlerror());
    }
  }
}

bool is_cupool_or_driver(const contender& who) {
  return who.name == "driver_pool" || who.name == "pages" || who.name == "cudaMallocAsync";
}

/// Each repetition gets a fresh allocator and times itself, so that warming up can stay out of the figure.
template <class Measure>
void add_benchmark(const std::string& name, const contender& who, bool crossing,
                   const Measure& measure_once) {
  const auto body = [&who, crossing, measure_once](benchmark::State& state) {
    for ([[maybe_unused]] auto once : state) {
      try {
        const measurement result = measure_once(*who.make(crossing));
        state.SetIterationTime(result.seconds_per_pair);
        state.counters.insert(result.counters.begin(), result.counters.end());
      } catch (const std::exception& error) {
        state.SkipWithError(error.what());
      }
    }
  };
  benchmark::RegisterBenchmark((name + "/" + who.name).c_str(), body)->UseManualTime()->Iterations(1);
}

void add_workload(const workload& load, const std::vector<contender>& contenders) {
  const auto scripts = std::make_shared<std::vector<script>>();
  for (const contender& who : contenders) {
    const bool is_floor = who.name == "floor";
    const bool is_peer = !is_cupool_or_driver(who) && !is_floor;
    if (who.kind != load.kind || (is_peer && !load.with_peers) || (is_floor && load.launches) ||
        (load.crossing && !who.can_cross)) {
      continue;
    }
    add_benchmark(load.name, who, load.crossing, [&load, scripts](allocator& target) {
      for (auto thread = static_cast<unsigned>(scripts->size()); thread < load.threads; ++thread) {
        scripts->push_back(load.write(thread));
      }
      return measure(target, load, *scripts);
    });
  }
}

}  // namespace
}  // namespace cupool::bench

int main(int argc, char** argv) {
  using namespace cupool::bench;
  benchmark::Initialize(&argc, argv);
  cudaDeviceProp gpu{};
  if (cudaSetDevice(0) != cudaSuccess || cudaGetDeviceProperties(&gpu, 0) != cudaSuccess) {
    std::puts("skipped: no GPU");
    return 4;
  }
  benchmark::AddCustomContext("gpu", gpu.name);

  std::vector<contender> contenders = built_in_contenders();
  load_peers(contenders);
  const std::vector<workload> workloads = all_workloads(argc > 1 ? argv[1] : CUPOOL_TRACES);
  for (const workload& load : workloads) add_workload(load, contenders);
  for (const contender& who : contenders) {
    if (who.kind != memory::device || who.name == "floor") continue;
    add_benchmark("streams in turn", who, false,
                  [](allocator& target) { return measure_turns(target, streams_in_turn()); });
  }
  for (const std::size_t gibibytes : {1, 16}) {
    for (const contender& who : contenders) {
      if (who.kind != memory::device || !is_cupool_or_driver(who)) continue;
      add_benchmark("two blocks of " + std::to_string(gibibytes) + " GiB", who, false,
                    [gibibytes](allocator& target) { return measure_copy(target, gibibytes << 30); });
    }
  }
  for (const cupool::patterns::pattern& pattern : cupool::patterns::all_patterns()) {
    for (const contender& who : contenders) {
      if (pattern.limit != 0 || who.kind != memory::device || !is_cupool_or_driver(who)) continue;
      add_benchmark(pattern.name, who, true,
                    [pattern](allocator& target) { return measure_pattern(target, pattern); });
    }
  }
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
