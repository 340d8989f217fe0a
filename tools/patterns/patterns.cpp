#include <patterns/draw.hpp>
#include <patterns/patterns.hpp>

namespace cupool::patterns {
namespace {

/// After so many frees, a cache may take a stream for one that is here to stay.
constexpr int warming_frees = 300;

std::vector<stream> new_streams(program& p, std::size_t count) {
  std::vector<stream> made(count);
  for (stream& one : made) one = p.machine.new_stream();
  return made;
}

void small_block_after_a_huge_one(program& p, std::size_t huge) {
  stream on = p.machine.new_stream();
  p.scratch(on, huge);
  block small = p.get(on, 2 * MiB);
  p.machine.synchronize(on);
  p.scratch(on, huge);
  p.put(on, small);
}

void results_among_temporaries(program& p, std::size_t largest) {
  stream on = p.machine.new_stream();
  draw random{1};
  std::vector<block> results;
  while (results.size() < 200) {
    const std::size_t bytes = random.between(largest / 32, largest);
    block input = p.get(on, bytes);
    block output = p.get(on, bytes);
    p.put(on, input);
    p.machine.synchronize(on);
    results.push_back(p.get(on, bytes / 40));
    p.put(on, output);
  }
  p.put_all(on, results);
}

void random_sizes_near_the_limit(program& p, std::size_t limit) {
  stream on = p.machine.new_stream();
  draw random{1};
  std::vector<block> live;
  std::size_t room = limit / 10 * 7;
  for (int step = 0; step < 3000; ++step) {
    const std::size_t bytes = random.between(limit / 16384, limit / 4);
    while (room < bytes) {
      block oldest = random.take_from(live);
      room += oldest.bytes;
      p.put(on, oldest);
    }
    room -= live.emplace_back(p.get(on, bytes)).bytes;
    p.machine.synchronize(on);
  }
  p.put_all(on, live);
}

struct pipeline_shape {
  std::size_t bytes;
  int steps;
  std::size_t blocks = 1;
  std::size_t stages = 1;
};

/// Blocks pass along a chain of streams and are freed on the last, which the first then joins. The CPU never
/// waits.
void fork_and_join(program& p, pipeline_shape shape) {
  const std::vector<stream> chain = new_streams(p, 1 + shape.stages);
  std::vector<block> batch;
  for (int step = 0; step < shape.steps; ++step) {
    while (batch.size() < shape.blocks) batch.push_back(p.get(chain.front(), shape.bytes));
    for (std::size_t i = 1; i < chain.size(); ++i) {
      p.machine.order_after(chain[i], chain[i - 1]);
      p.machine.work(chain[i], 5);
    }
    p.put_all(chain.back(), batch);
    p.machine.order_after(chain.front(), chain.back());
  }
}

/// Each stream follows the one before through an event, and needs the same memory.
void relay(program& p, std::size_t bytes, std::size_t blocks) {
  const std::vector<stream> runners = new_streams(p, 12);
  for (stream on : runners) p.scratch(on, 4 * KiB, warming_frees);
  std::vector<block> batch;
  for (std::size_t leg = 0; leg < 2 * runners.size(); ++leg) {
    stream on = runners[leg % runners.size()];
    while (batch.size() < blocks) batch.push_back(p.get(on, bytes));
    p.machine.work(on, 25);
    p.put_all(on, batch);
    p.machine.order_after(runners[(leg + 1) % runners.size()], on);
  }
}

void streams_take_turns(program& p, std::size_t bytes) {
  const std::vector<stream> workers = new_streams(p, 40);
  std::vector<block> results(workers.size());
  for (stream on : workers) p.scratch(on, 4 * KiB, warming_frees);
  for (std::size_t turn = 0; turn < 5 * workers.size(); ++turn) {
    const std::size_t i = turn % workers.size();
    p.put(workers[i], results[i]);
    p.scratch(workers[i], bytes);
    results[i] = p.get(workers[i], 2 * MiB);
    p.machine.synchronize(workers[i]);
  }
  p.put_all(workers.front(), results);
}

block serve_request(program& p, stream on, std::size_t bytes) {
  p.scratch(on, 4 * KiB, warming_frees);
  p.scratch(on, bytes);
  const block result = p.get(on, 2 * MiB);
  p.scratch(on, bytes / 2);
  p.machine.synchronize(on);
  return result;
}

void stream_for_each_request(program& p, std::size_t bytes) {
  stream replies = p.machine.new_stream();
  for (int request = 0; request < 100; ++request) {
    stream on = p.machine.new_stream();
    block result = serve_request(p, on, bytes);
    p.machine.destroy(on);
    p.put(replies, result);
    p.machine.synchronize(replies);
  }
}

void thread_for_each_request(program& p, std::size_t bytes) {
  stream replies = p.machine.new_stream();
  for (int request = 0; request < 60; ++request) {
    block result;
    p.machine.on_new_thread([&](stream on) { result = serve_request(p, on, bytes); });
    p.put(replies, result);
    p.machine.synchronize(replies);
  }
}

/// A stream keeps replacing many small blocks, and ends. Another frees them.
void small_blocks_outlive_their_stream(program& p, std::size_t total) {
  stream heir = p.machine.new_stream();
  for (int job = 0; job < 3; ++job) {
    stream on = p.machine.new_stream();
    std::vector<block> table(total / (256 * KiB));
    for (std::size_t step = 0; step < 3 * table.size(); ++step) {
      p.put(on, table[step % table.size()]);
      table[step % table.size()] = p.get(on, 256 * KiB);
    }
    p.machine.synchronize(on);
    p.machine.destroy(on);
    p.put_all(heir, table);
    p.machine.synchronize(heir);
  }
}

/// Each stream in turn needs many small blocks, and keeps a few that lie scattered among them.
void scattered_survivors(program& p, std::size_t total) {
  draw random{1};
  std::vector<block> survivors;
  const std::vector<stream> workers = new_streams(p, 4);
  for (stream on : workers) {
    std::vector<block> batch;
    for (std::size_t bytes = 0; bytes < total; bytes += batch.back().bytes)
      batch.push_back(p.get(on, random.between(16 * KiB, MiB)));
    for (std::size_t kept = batch.size() / 10; kept > 0; --kept) survivors.push_back(random.take_from(batch));
    p.put_all(on, batch);
    p.machine.synchronize(on);
  }
  p.put_all(workers.front(), survivors);
}

void thousand_streams(program& p, std::size_t bytes) {
  const std::vector<stream> all = new_streams(p, 1000);
  std::vector<block> states(all.size());
  draw random{1};
  for (int step = 0; step < 4000; ++step) {
    const std::size_t i = random.below(all.size());
    p.put(all[i], states[i]);
    states[i] = p.get(all[i], 4 * KiB);
    p.scratch(all[i], bytes);
    p.machine.synchronize(all[i]);
  }
  p.put_all(all.front(), states);
}

}  // namespace

std::vector<pattern> all_patterns(std::size_t shrink) {
  const std::size_t unit = MiB / shrink;
  const auto with = [](auto function, auto... arguments) {
    return [=](program& p) { function(p, arguments...); };
  };
  return {
      {"a small block after a huge one", with(small_block_after_a_huge_one, 2048 * unit), 2080},
      {"a small block after a huge one under a limit", with(small_block_after_a_huge_one, 2048 * unit), 2080,
       3072 * unit},
      {"results among temporaries", with(results_among_temporaries, 488 * unit), 1344},
      {"results among temporaries under a limit", with(results_among_temporaries, 488 * unit), 1344,
       2048 * unit},
      {"random sizes at 70% of the limit", with(random_sizes_near_the_limit, 1024 * unit), 1024, 1024 * unit},
      {"fork and join with large blocks", with(fork_and_join, pipeline_shape{256 * unit, 60}), 256},
      {"fork and join with medium blocks", with(fork_and_join, pipeline_shape{6 * MiB, 200}), 32},
      {"fork and join with many small blocks",
       with(fork_and_join, pipeline_shape{384 * KiB, 20, 1024 / shrink}), 384},
      {"a pipeline of six streams", with(fork_and_join, pipeline_shape{40 * unit, 30, 4, 5}), 160},
      {"a relay of large blocks", with(relay, 24 * MiB, 16 / shrink), 416},
      {"a relay of small blocks", with(relay, 512 * KiB, 512 / shrink), 288},
      {"40 streams take turns with large blocks", with(streams_take_turns, 256 * unit), 352},
      {"40 streams take turns with medium blocks", with(streams_take_turns, 12 * MiB), 96},
      {"a stream for each request", with(stream_for_each_request, 256 * unit), 256},
      {"a thread for each request", with(thread_for_each_request, 20 * MiB), 32},
      {"small blocks outlive their stream", with(small_blocks_outlive_their_stream, 1024 * unit), 1024},
      {"scattered survivors", with(scattered_survivors, 1024 * unit), 1344},
      {"1000 streams with large blocks", with(thousand_streams, 256 * unit), 288},
      {"1000 streams with small blocks", with(thousand_streams, MiB), 32},
  };
}

}  // namespace cupool::patterns
