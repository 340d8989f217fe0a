// The time and the device memory of whole programs, for every contender. The names are program/contender.
// Takes Google Benchmark's flags, and fails if any result is wrong.
#include <benchmark/benchmark.h>

#include <chrono>
#include <cstdio>
#include <future>

#include "handles.hpp"
#include "program.hpp"

namespace cupool::programs {
namespace {

struct program {
  std::string name;
  unsigned threads;
  needs memory;
  std::shared_future<job> prepared;  ///< On first use.
};

std::vector<program> all_programs() {
  const auto later = [](auto make, auto... arguments) {
    return std::async(std::launch::deferred, make, arguments...).share();
  };
  constexpr unsigned small_table = 1 << 16, medium_table = 1 << 20, large_table = 1 << 24;
  return {
      {"small join", 1, needs::device_memory, later(hash_join, small_table, 400)},
      {"small join, 8 threads", 8, needs::device_memory, later(hash_join, small_table, 100)},
      {"medium join, 8 threads", 8, needs::device_memory, later(hash_join, medium_table, 60)},
      {"large join", 1, needs::device_memory, later(hash_join, large_table, 40)},
      {"large join, 8 threads", 8, needs::device_memory, later(hash_join, large_table, 8)},
      {"small solver, 8 threads", 8, needs::device_memory, later(solver, 1 << 13, 3)},
      {"large solver, 8 threads", 8, needs::device_memory, later(solver, 1 << 20, 3)},
      {"graph search", 1, needs::device_memory, later(graph_search, 1 << 21, 30)},
      {"small uploads", 1, needs::pinned_too, later(upload_pipeline, 1 << 18, 1000)},
      {"large uploads", 1, needs::pinned_too, later(upload_pipeline, 1 << 24, 100)},
      {"cudaMalloc loop", 1, needs::runtime_calls, later(malloc_loop, calls::runtime_style, 200)},
      {"the loop in stream order", 1, needs::pinned_too, later(malloc_loop, calls::stream_ordered, 200)},
  };
}

/// One thread's streams and mailbox.
class station {
 public:
  [[nodiscard]] worker equip(provider& memory, std::uint64_t* mailbox, unsigned seed) const {
    return {memory, streams_[0], streams_[1], mailbox, seed};
  }

 private:
  owned_stream streams_[2];
};

/// Each has a cache line.
std::uint64_t* mailbox(unsigned thread) {
  constexpr std::size_t words = 8, most_threads = 8;
  static void* const all = [] {
    void* block = nullptr;
    check(cudaMallocHost(&block, most_threads * words * sizeof(std::uint64_t)));
    return block;
  }();
  return static_cast<std::uint64_t*>(all) + thread * words;
}

void run(const job& work, const std::vector<station>& stations, provider& memory, unsigned number) {
  std::vector<std::future<void>> threads;
  for (unsigned thread = 0; thread < stations.size(); ++thread) {
    const worker self = stations[thread].equip(memory, mailbox(thread), 100 * number + thread);
    threads.push_back(
        std::async(stations.size() == 1 ? std::launch::deferred : std::launch::async, [&work, self] {
          check(cudaSetDevice(0));
          work(self);
        }));
  }
  for (std::future<void>& thread : threads) thread.get();
  check(cudaDeviceSynchronize());
}

template <class Step>
double seconds_for(Step step) {
  const auto start = std::chrono::steady_clock::now();
  step();
  return std::chrono::duration<double>{std::chrono::steady_clock::now() - start}.count();
}

/// The first run includes making the allocator, and its growth. The time is that of the second, on other
/// inputs.
void measure(benchmark::State& state, const program& what, const contender& who) {
  const job& work = what.prepared.get();
  const std::vector<station> stations(what.threads);
  std::unique_ptr<provider> memory;
  state.counters["first_ms"] = 1e3 * seconds_for([&] {
                                 memory = who.make(what.memory);
                                 run(work, stations, *memory, 0);
                               });
  const std::size_t calls_in_first = memory->driver_calls();
  state.SetIterationTime(seconds_for([&] { run(work, stations, *memory, 1); }));
  state.counters["driver_calls"] = static_cast<double>(memory->driver_calls() - calls_in_first);
  state.counters["peak_mib"] = static_cast<double>(memory->peak_device_bytes()) / (1 << 20);
}

}  // namespace
}  // namespace cupool::programs

int main(int argc, char** argv) {
  using namespace cupool::programs;
  benchmark::Initialize(&argc, argv);
  setenv("CUDA_MODULE_LOADING", "EAGER", 0);  // Or whoever comes first would pay for loading the kernels.
  cudaDeviceProp gpu{};
  if (cudaSetDevice(0) != cudaSuccess || cudaGetDeviceProperties(&gpu, 0) != cudaSuccess) {
    std::puts("skipped: no GPU");
    return 4;
  }
  benchmark::AddCustomContext("gpu", gpu.name);
  mailbox(0);

  const std::vector<contender> contenders = all_contenders();
  bool failed = false;
  for (const program& what : all_programs()) {
    for (const contender& who : contenders) {
      if (who.name == "floor" && what.memory != needs::device_memory) continue;
      const auto body = [what, &who, &failed](benchmark::State& state) {
        for ([[maybe_unused]] auto once : state) {
          try {
            measure(state, what, who);
          } catch (const std::exception& error) {
            state.SkipWithError(error.what());
            failed = true;
          }
        }
      };
      auto* const added = benchmark::RegisterBenchmark((what.name + "/" + who.name).c_str(), body);
      added->UseManualTime()->Iterations(1)->Unit(benchmark::kMillisecond);
      if (who.name == "cudaMalloc") added->Repetitions(3);  // It takes longer than all the others together.
    }
  }
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return failed ? 1 : 0;
}
