// A query server. Each tenant and each query has a budget, and when the pool is full, a worker spills the
// results that it keeps to pinned memory.

#include <thrust/sequence.h>
#include <thrust/sort.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <deque>
#include <functional>
#include <future>
#include <string>
#include <thread>

#include <cupool/cupool.hpp>
#include <cupool/thrust.hpp>

#include "common.hpp"

namespace {

constexpr std::size_t MiB = 1 << 20;
constexpr int workers = 4, queries_each = 40;
constexpr std::size_t query_budget = 32 * MiB, pool_limit = 192 * MiB;

using column = cupool::unique_buffer<int>;

std::atomic<int> answered{0}, refused{0}, spilled{0};

/// The results of one worker, which stay until their clients fetch them.
class result_store {
 public:
  void keep(column result) { on_device_.push_back(std::move(result)); }

  /// Nothing here waits: the copy and the free are both in the order of the result's stream.
  bool spill_oldest() {
    if (on_device_.empty()) return false;
    const column& cold = on_device_.front();
    column& copy = on_host_.emplace_back(cold.stream(), cupool::pinned_memory_resource{}, cold.size());
    example::check(
        cudaMemcpyAsync(copy.data(), cold.data(), cold.size_bytes(), cudaMemcpyDefault, cold.stream().get()));
    on_device_.pop_front();
    return true;
  }

  std::size_t spilled() const { return on_host_.size(); }

  bool are_all_sorted(const example::stream& stream) {
    while (spill_oldest()) continue;
    stream.synchronize();
    for (const column& result : on_host_) {
      for (std::size_t row = 0; row < result.size(); ++row) {
        if (result.data()[row] != static_cast<int>(row)) return false;
      }
    }
    return true;
  }

 private:
  std::deque<column> on_device_, on_host_;
};

struct worker {
  example::stream stream;
  result_store results;

  /// The budget covers the result, and Thrust's scratch space too.
  void answer(const cupool::scoped_resource<>& query, int rows) {
    column result{stream.get(), query, static_cast<std::size_t>(rows)};
    const auto policy = cupool::exec_policy_nosync(stream.get(), query);
    thrust::sequence(policy, result.begin(), result.end(), rows - 1, -1);
    thrust::sort(policy, result.begin(), result.end());
    results.keep(std::move(result));
  }

  bool serve(const cupool::scoped_resource<>& tenant) {
    for (int number = 1; number <= queries_each;) {
      const int rows = number % 10 == 0 ? 6'000'000 : 200'000 + 40'000 * number;
      const cupool::scoped_resource query{tenant, "query " + std::to_string(number), query_budget};
      try {
        answer(query, rows);
        ++answered;
      } catch (const cupool::out_of_memory& error) {
        if (error.scope() != query.name()) {  // The tenant or the pool is full, so it is worth another try.
          if (!results.spill_oldest()) std::this_thread::yield();
          continue;
        }
        if (refused++ == 0) std::puts(error.what());
      }
      ++number;
    }
    spilled += static_cast<int>(results.spilled());
    return results.are_all_sorted(stream);
  }
};

}  // namespace

int main() {
  return example::run([] {
    const cupool::device_memory_pool pool;
    pool.set_max_pool_size(pool_limit);
    const std::array tenants{cupool::scoped_resource{pool, "analytics", 160 * MiB},
                             cupool::scoped_resource{pool, "dashboards", 80 * MiB}};
    std::array<worker, workers> team;

    // The handler runs on the thread whose request failed, and the stream says whose that is.
    pool.set_out_of_memory_handler([&](const cupool::out_of_memory& error) {
      for (worker& each : team) {
        if (each.stream.get() == error.stream()) return each.results.spill_oldest();
      }
      return false;
    });

    std::array<std::future<bool>, workers> running;
    for (std::size_t i = 0; i < team.size(); ++i)
      running[i] = std::async(std::launch::async, &worker::serve, &team[i], std::cref(tenants[i % 2]));
    bool correct = true;
    for (std::future<bool>& one : running) correct = one.get() && correct;

    std::printf("%d queries answered, %d over their budget, %d results spilled\n", answered.load(),
                refused.load(), spilled.load());
    for (const auto& tenant : tenants)
      std::printf("%s: at most %zu MiB live\n", std::string{tenant.name()}.c_str(),
                  tenant.peak_live_bytes() / MiB);
    std::printf("%zu MiB are reserved after a trim that waits for nothing\n", pool.try_trim_to(0) / MiB);
    return correct && refused == workers * queries_each / 10 && spilled > 0 &&
           pool.statistics().peak_live_bytes <= pool_limit && pool.snapshot().leak_report().empty();
  });
}
