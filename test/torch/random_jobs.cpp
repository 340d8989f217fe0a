// Random PyTorch jobs. The machine checks their data, and a listener rebuilds the snapshots from the history.
#include <core/checked_stage.hpp>
#include <patterns/draw.hpp>
#include <src/driver/native_pool.hpp>

#include "stage.hpp"

using namespace cupool;
using namespace cupool::test;

namespace {

/// Does what PyTorch's viewer does with a history, and needs what that needs.
struct history_follower final : listener {
  segment_map segments;
  std::map<std::uintptr_t, extent> active;
  int faults = 0;

  [[nodiscard]] bool is_in_a_segment(extent span) const {
    const auto found = entry_around(segments.all(), span.base);
    return found != segments.all().end() && span.end() <= found->first + found->second.size;
  }
  [[nodiscard]] bool has_block_in(extent span) const {
    const auto above = active.lower_bound(span.end());
    return above != active.begin() && std::prev(above)->second.end() > span.base;
  }

  void hear(int /*device*/, const event& heard) noexcept override {
    const extent span{heard.address, heard.size};
    if (heard.what == event::kind::segment_added) segments.add(span, heard.label);
    if (heard.what == event::kind::free_completed) faults += active.erase(span.base) == 1 ? 0 : 1;
    if (heard.what != event::kind::allocated && heard.what != event::kind::segment_removed) return;
    if (!is_in_a_segment(span) || has_block_in(span)) return static_cast<void>(++faults);
    heard.what == event::kind::allocated ? active.emplace(span.base, span).second : segments.remove(span);
  }
};

class random_job {
 public:
  random_job(torch_stage& stage, std::uint64_t seed) : stage_{stage}, random_{seed} {
    stage_.device().pools().retain(mem_pool, nullptr);
  }
  random_job(const random_job&) = delete;
  random_job& operator=(const random_job&) = delete;
  ~random_job() {
    while (!graphs_.empty()) destroy_graph();
    stage_.device().pools().release(mem_pool);
  }

  void step() {
    const std::size_t choice = random_.below(100);
    if (choice < 40) return make_tensor();
    if (choice < 45) return stage_.use(mem_pool, [&] { make_tensor(); });
    if (choice < 85) return free_tensor();
    if (choice < 88) return capture_graph();
    if (choice < 90) return destroy_graph();
    if (choice < 91) return stage_.engine.empty_cache(no_private_pool);
    if (choice < 95) return stage_.machine.advance(random_.below(200));
    if (!graphs_.empty()) stage_.machine.launch(graphs_[random_.below(graphs_.size())].first, stage_.main);
  }

 private:
  struct tensor {
    void* pointer;
    std::size_t bytes;
    torch_stream stream;
    std::uint32_t value;
  };

  torch_stream any_stream() {
    const std::array all{torch_stream{stage_.main}, torch_stream{stage_.side}, stage_.foreign(external_)};
    return all[random_.below(all.size())];
  }

  void add_tensor(std::vector<tensor>& to, torch_stream stream) try {
    const std::size_t bytes = random_.between(KiB, 48 * MiB) / 4 * 4;
    for (CUstream reader : std::exchange(late_readers_[{stream.handle, is_small(bytes)}], {}))
      stage_.machine.wait(stream.handle, reader);
    ++value_;
    to.push_back({stage_.fill(stream, bytes, value_), bytes, stream, value_});
  } catch (const out_of_memory&) {  // NOLINT(bugprone-empty-catch): a job under a limit goes on.
  }

  void make_tensor() {
    const torch_stream stream = any_stream();
    stage_.machine.keep_busy(stream.handle, random_.below(20));
    add_tensor(tensors_, stream);
  }

  /// Its last reader is its own stream, or another with or without `record_stream`.
  void free_tensor() {
    if (tensors_.empty()) return;
    const tensor item = random_.take_from(tensors_);
    const torch_stream reader = random_.one_in(3) ? any_stream() : item.stream;
    const bool records = random_.one_in(2);
    if (reader.handle != item.stream.handle) stage_.machine.wait(reader.handle, item.stream.handle);
    stage_.machine.keep_busy(reader.handle, random_.below(20));
    stage_.machine.expect(reader.handle, item.pointer, item.bytes, item.value);
    if (records) stage_.engine.record_stream(item.pointer, reader);
    stage_.free(item.pointer);
    if (!records) late_readers_[{item.stream.handle, is_small(item.bytes)}].insert(reader.handle);
  }

  void capture_graph() {
    const pool_id pool{1 + random_.below(3), 0};
    const auto work = [&] {
      std::vector<tensor> temporaries;
      for (int steps = 0; steps < 30 || !temporaries.empty(); ++steps) {
        if (steps < 30 && (temporaries.empty() || !random_.one_in(3))) {
          add_tensor(temporaries, {capturing_});
          continue;
        }
        const tensor item = random_.take_from(temporaries);
        stage_.machine.expect(capturing_, item.pointer, item.bytes, item.value);
        stage_.free(item.pointer);
      }
    };
    graphs_.emplace_back(stage_.capture(capturing_, pool, work), pool);
  }

  void destroy_graph() {
    if (graphs_.empty()) return;
    const auto [graph, pool] = random_.take_from(graphs_);
    stage_.destroy(graph, pool);
  }

  torch_stage& stage_;
  patterns::draw random_;
  CUstream external_ = stage_.machine.create_stream(), capturing_ = stage_.machine.create_stream();
  std::uint32_t value_ = 0;
  std::vector<tensor> tensors_;
  /// A stream waits for these only before its next tensor of that size class.
  std::map<std::pair<CUstream, bool>, std::set<CUstream>> late_readers_;
  std::vector<std::pair<CUgraph, pool_id>> graphs_;
};

void check_books(torch_stage& stage, const history_follower& follower) {
  const figures now = stage.read();
  counters reserved;
  std::int64_t segments = 0, live = 0, active = 0;
  for (const segment_report& segment : stage.device().snapshot(no_private_pool)) {
    ++segments;
    reserved.change(segment.label.small, static_cast<std::int64_t>(segment.size));
    std::size_t covered = 0;
    for (const block_report& block : segment.blocks) {
      covered += block.size;
      live += block.state == block_report::status::live ? static_cast<std::int64_t>(block.size) : 0;
      active += block.state != block_report::status::free ? 1 : 0;
    }
    REQUIRE(covered == segment.size);
  }
  REQUIRE(follower.faults == 0);
  REQUIRE(std::tuple{segments, live, active, reserved.small.current} ==
          std::tuple{now.segments.all.current, now.live_bytes.all.current, now.active_blocks.all.current,
                     now.reserved_bytes.small.current});
  REQUIRE(static_cast<std::size_t>(segments) == follower.segments.all().size());
  REQUIRE(static_cast<std::size_t>(active) == follower.active.size());
  stage.pools.get(memory_kind::device, 0).pool().validate();
}

}  // namespace

TEST_CASE("random jobs keep their data, their limit and true books") {
  const std::uint64_t seed = GENERATE(range(0, 8));
  const bool has_checks = GENERATE(false, true);
  const expected_faults none;
  const std::size_t limit = seed % 2 == 0 ? 0 : 384 * MiB;
  CAPTURE(seed, has_checks);
  simulator::machine_description description;
  description.gpus[0].virtual_memory = seed < 6;
  history_follower follower;
  torch_stage stage{description};
  if (has_checks) stage.pools.require_checks(/*every_byte=*/true);
  stage.pools.set_max_pool_size(limit);
  stage.engine.set_listeners(&follower, nullptr);
  random_job job{stage, seed};
  for (int steps = 1; steps <= 1500; ++steps) {
    if (steps == 700 && seed % 3 == 2) stage.engine.allow_registration();
    job.step();
    if (steps % 100 == 0) static_cast<void>(stage.device().pool().pool().check());
    if (steps % 50 != 0 || (steps >= 700 && seed % 3 == 2)) continue;
    check_books(stage, follower);
    const pool_statistics now = stage.pools.get(memory_kind::device, 0).statistics();
    if (limit != 0)
      REQUIRE(
          (now.live_bytes <= limit && now.live_bytes + now.cached_bytes <= limit + detail::margin_of(limit)));
  }
  CHECK(follower.faults == 0);
}

TEST_CASE("threads allocate, route and empty the cache at the same time") {
  torch_stage stage;
  stage.device().pools().retain(mem_pool, nullptr);
  const auto work = [&](std::uint64_t seed) {
    stage.machine.set_device(0);
    patterns::draw random{seed};
    CUstream stream = stage.machine.create_stream();
    for (std::uint32_t turn = 0; turn < 300; ++turn) {
      const bool routed = random.one_in(4);
      if (routed)
        stage.device().pools().begin_route(mem_pool, [stream](CUstream asked) { return asked == stream; });
      const std::size_t bytes = random.between(KiB, 8 * MiB) / 4 * 4;
      void* const block = stage.device().allocate({bytes, {stream, 0, seed % 2 == 0}}).pointer;
      stage.machine.write(stream, block, bytes, turn);
      if (routed) stage.device().pools().end_route(mem_pool), stage.device().pools().release(mem_pool);
      if (random.one_in(4)) stage.engine.record_stream(block, {stage.side});
      if (random.one_in(20)) stage.device().snapshot(no_private_pool);
      if (random.one_in(50)) stage.engine.empty_cache(no_private_pool);
      stage.machine.expect(stream, block, bytes, turn);
      stage.engine.free(block, {});
    }
  };
  std::array<std::thread, 4> threads;
  for (std::uint64_t seed = 0; seed < threads.size(); ++seed) threads[seed] = std::thread{work, seed};
  for (std::thread& thread : threads) thread.join();
  CHECK(stage.read().live_blocks.all.added == 1200);
  CHECK(stage.read().live_bytes.all.current == 0);
  stage.device().pools().release(mem_pool);
}
