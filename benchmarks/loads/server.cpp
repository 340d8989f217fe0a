// A query server, whose threads drop the results that they have kept when memory runs out.
#include <algorithm>
#include <benchmarks/programs/program.hpp>
#include <list>

#include "marked_block.hpp"
#include "meter.hpp"
#include "threads.hpp"

namespace cupool::loads {
namespace {

constexpr std::size_t server_threads = 8;
/// For each thread. With the sizes below, it puts the peak of live memory at about 6 GiB.
constexpr std::size_t most_kept_results = 4;
/// A run that has lasted this long makes no more allocations.
constexpr seconds time_cap{7};

/// The sizes of its buffers. The last is its result.
using query = std::vector<std::size_t>;

/// Sizes are log-uniform in a window, which slides from 4 KiB–16 MiB up to 125 KiB–500 MiB and back, twice.
std::vector<query> draw_queries(unsigned count) {
  constexpr double lowest_top = 16 * mebibyte, highest_top = 500 * mebibyte;
  constexpr unsigned window_ratio = 4096, waves = 2, fewest_buffers = 3, most_buffers = 8;
  std::mt19937 random{1};
  std::vector<query> queries(count);
  for (unsigned number = 0; number < count; ++number) {
    const double phase = std::fmod(1.0 * waves * number / count, 1.0);
    const double height = 1 - std::abs(2 * phase - 1);
    const auto top = static_cast<unsigned>(lowest_top * std::pow(highest_top / lowest_top, height));
    queries[number].resize(std::uniform_int_distribution{fewest_buffers, most_buffers}(random));
    for (std::size_t& bytes : queries[number]) bytes = programs::draw_size(random, top / window_ratio, top);
  }
  return queries;
}

enum class outcome { answered, given_up, out_of_time };

/// One thread's part of the server.
class responder {
 public:
  responder(provider& memory, cudaStream_t stream, const stopwatch& run)
      : memory_{memory}, stream_{stream}, run_{run} {}

  outcome serve(const query& sizes) {
    const outcome result = queue(sizes);
    check(cudaStreamSynchronize(stream_));
    return result;
  }

 private:
  outcome queue(const query& sizes) {
    std::list<marked_block> buffers;
    while (buffers.size() < sizes.size()) {
      if (run_.elapsed() > time_cap) return outcome::out_of_time;
      try {
        buffers.emplace_back(memory_, stream_, sizes[buffers.size()]);
      } catch (const std::bad_alloc&) {
        if (kept_.empty()) return outcome::given_up;
        keep_newest(kept_.size() / 2);
      }
    }
    kept_.splice(kept_.end(), buffers, std::prev(buffers.end()));
    keep_newest(most_kept_results);
    return outcome::answered;
  }

  void keep_newest(std::size_t count) {
    while (kept_.size() > count) kept_.pop_front();
  }

  provider& memory_;
  cudaStream_t stream_;
  const stopwatch& run_;
  std::list<marked_block> kept_;  ///< Oldest first.
};

/// The threads take the queries from one queue, so that they all see the same drift.
figures serve_all(const std::vector<query>& queries, provider& memory, const stream_set& streams) {
  meter metered{memory};
  std::vector<outcome> outcomes(queries.size(), outcome::out_of_time);
  std::atomic<std::size_t> next{0};
  const stopwatch run;
  run_threads(streams.size(), [&](std::size_t thread) {
    responder self{metered, streams[thread], run};
    for (std::size_t number = next++; number < queries.size(); number = next++) {
      outcomes[number] = self.serve(queries[number]);
      if (outcomes[number] == outcome::out_of_time) return;
    }
  });
  check(cudaDeviceSynchronize());

  figures result = metered.readings();
  result["wall_ms"] = run.elapsed().count();
  const auto count = [&](outcome which) {
    return static_cast<double>(std::count(outcomes.begin(), outcomes.end(), which));
  };
  result["queries"] = static_cast<double>(queries.size());
  result["given_up"] = count(outcome::given_up);
  result["cut_off"] = count(outcome::out_of_time);
  return result;
}

}  // namespace

load query_server(std::string name, unsigned queries, shortage short_by) {
  const auto run = [queries](provider& memory, const stream_set& streams) {
    return serve_all(draw_queries(queries), memory, streams);
  };
  return {std::move(name), server_threads, time_cap, run, short_by};
}

}  // namespace cupool::loads
