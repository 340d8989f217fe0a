#include "measure.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>

namespace cupool::bench {
namespace {

using clock = std::chrono::steady_clock;

constexpr double warm_seconds = 0.03;
constexpr double timed_seconds = 0.03;

double seconds_since(clock::time_point start) {
  return std::chrono::duration<double>{clock::now() - start}.count();
}

/// Plays one script on streams of its own, and frees what is live at its end.
class player {
 public:
  player(allocator& target, const script& played, bool launches = false) : target_{target}, script_{played} {
    state_.streams.resize(played.streams);
    for (cudaStream_t& stream : state_.streams) {
      if (!played.on_default_stream) check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    }
    state_.blocks.resize(played.slots);
    if (launches) state_.use = launch_kernel;
    run(played.prologue);
  }
  player(const player&) = delete;
  player& operator=(const player&) = delete;

  ~player() {
    for (const cudaStream_t stream : state_.streams) {
      if (stream != nullptr) cudaStreamDestroy(stream);
    }
  }

  void play(std::size_t events) {
    const event* const first = script_.loop.data() + position_;
    events = std::min(events, script_.loop.size() - position_);
    target_.run(first, first + events, state_);
    position_ = (position_ + events) % script_.loop.size();
    played_ += events;
  }

  /// Plays `step` events at a time, and gives the seconds for a pair.
  double play_for(double seconds, std::size_t step) {
    played_ = 0;
    const clock::time_point start = clock::now();
    double elapsed = 0;
    do {
      play(step);
    } while ((elapsed = seconds_since(start)) < seconds);
    return elapsed / static_cast<double>(played_) * 2;
  }

  double play_pass() { return play_for(0, script_.loop.size()); }

  void synchronize() const {
    for (const cudaStream_t stream : state_.streams) check(cudaStreamSynchronize(stream));
  }

  /// Between the first two blocks.
  void copy(std::size_t bytes) const {
    check(cudaMemcpyAsync(state_.blocks[1], state_.blocks[0], bytes, cudaMemcpyDeviceToDevice,
                          state_.streams[0]));
  }

  void free_all() {
    std::vector<event> last(script_.slots, event{0, 0, 0, true});
    for (const event& item : script_.prologue) last[item.slot] = item;
    for (std::size_t i = 0; i < position_; ++i) last[script_.loop[i].slot] = script_.loop[i];
    last.erase(std::remove_if(last.begin(), last.end(), [](const event& item) { return item.is_free; }),
               last.end());
    for (event& item : last) item.is_free = true;
    run(last);
    synchronize();
  }

 private:
  void run(const std::vector<event>& events) {
    target_.run(events.data(), events.data() + events.size(), state_);
  }

  allocator& target_;
  const script& script_;
  session state_;
  std::size_t position_ = 0;
  std::size_t played_ = 0;
};

double live_peak(const script& played) {
  std::uint64_t live = 0;
  std::uint64_t peak = 0;
  for (const std::vector<event>* part : {&played.prologue, &played.loop}) {
    for (const event& item : *part)
      peak = std::max(peak, live = item.is_free ? live - item.bytes : live + item.bytes);
  }
  return static_cast<double>(peak);
}

/// Of single calls, each with one reading of the clock.
double tail_latency(player& warm, std::size_t events) {
  std::vector<double> seconds(events);
  for (double& one : seconds) {
    const clock::time_point start = clock::now();
    warm.play(1);
    one = seconds_since(start);
  }
  const auto tail = seconds.begin() + static_cast<std::ptrdiff_t>(events * 999 / 1000);
  std::nth_element(seconds.begin(), tail, seconds.end());
  return *tail;
}

measurement measure_passes(allocator& target, const workload& load, const script& played) {
  measurement result;
  player one{target, played};
  const double peak = live_peak(played);
  result.counters["cold_ns"] = one.play_pass() * 1e9;
  result.counters["memory_first"] = static_cast<double>(target.peak_reserved_bytes()) / peak;
  for (int pass = 2; pass <= 5; ++pass) one.play_pass();
  result.counters["memory_fifth"] = static_cast<double>(target.peak_reserved_bytes()) / peak;
  result.seconds_per_pair = one.play_for(timed_seconds, played.loop.size());
  if (load.is_trace) result.counters["tail_ns"] = tail_latency(one, played.loop.size()) * 1e9;
  one.free_all();
  return result;
}

/// Every thread keeps playing until all are warm, and until all have been timed.
double measure_thread(allocator& target, const workload& load, const script& played,
                      std::atomic<unsigned>& arrived) {
  constexpr std::size_t step = 512;
  unsigned stages = 0;
  try {
    check(cudaSetDevice(0));
    player one{target, played, load.launches};
    const auto meet = [&] {
      ++arrived;
      for (++stages; arrived < stages * load.threads;) one.play(step / 8);
    };
    one.play_for(warm_seconds * (1 + static_cast<double>(played.slots) / 25'000), step);
    meet();
    const double seconds = one.play_for(timed_seconds, step);
    meet();
    one.free_all();
    return seconds;
  } catch (...) {
    arrived += 2 - stages;
    throw;
  }
}

}  // namespace

measurement measure(allocator& target, const workload& load, const std::vector<script>& scripts) {
  if (load.measures_memory) return measure_passes(target, load, scripts[0]);
  std::atomic<unsigned> arrived{0};
  std::vector<std::future<double>> threads;
  for (const script& played : scripts) {
    const std::launch where = scripts.size() == 1 ? std::launch::deferred : std::launch::async;
    threads.push_back(std::async(where, [&] { return measure_thread(target, load, played, arrived); }));
  }
  double pairs_per_second = 0;
  for (std::future<double>& thread : threads) pairs_per_second += 1 / thread.get();
  return {static_cast<double>(scripts.size()) / pairs_per_second, {}};
}

measurement measure_copy(allocator& target, std::size_t bytes) {
  const script blocks{
      {}, {{bytes, 0, 0, false}, {bytes, 1, 0, false}, {bytes, 0, 0, true}, {bytes, 1, 0, true}}, 2};
  player one{target, blocks};
  clock::time_point start = clock::now();
  one.play(2);
  one.synchronize();
  const double growth = seconds_since(start);
  one.copy(bytes);
  one.synchronize();

  start = clock::now();
  one.copy(bytes);
  const double call = seconds_since(start);
  one.synchronize();
  const double whole = seconds_since(start);
  one.free_all();
  return {growth / 2, {{"growth_ms", growth * 1e3}, {"call_us", call * 1e6}, {"copy_us", whole * 1e6}}};
}

measurement measure_turns(allocator& target, const script& turns) {
  player one{target, turns};
  const clock::time_point start = clock::now();
  for (std::size_t turn = 0; turn < turns.streams; ++turn) {
    one.play(turns.loop.size() / turns.streams);
    one.synchronize();
  }
  return {seconds_since(start) / static_cast<double>(turns.loop.size()) * 2,
          {{"reserved_gib", static_cast<double>(target.peak_reserved_bytes()) / (1 << 30)}}};
}

}  // namespace cupool::bench
