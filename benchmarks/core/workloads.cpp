#include "workloads.hpp"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <numeric>
#include <random>
#include <set>

namespace cupool::bench {
namespace {

constexpr std::size_t KiB = 1024;
constexpr std::size_t MiB = 1024 * KiB;

event make_event(std::size_t bytes, std::size_t slot, std::size_t stream, bool is_free) {
  return {bytes, static_cast<std::uint32_t>(slot), static_cast<std::uint32_t>(stream) & 0x7fffffff, is_free};
}

event freeing(event allocation) {
  allocation.is_free = true;
  return allocation;
}

std::size_t log_uniform(std::mt19937_64& random, std::size_t largest) {
  std::uniform_real_distribution<double> exponent{8, std::log2(static_cast<double>(largest))};
  return static_cast<std::size_t>(std::exp2(exponent(random)));
}

auto pairs(std::size_t bytes, std::size_t freeing_stream = 0) {
  return [=](unsigned) {
    script result{{}, {}, 1, freeing_stream + 1};
    for (int i = 0; i < 256; ++i) {
      result.loop.push_back(make_event(bytes, 0, 0, false));
      result.loop.push_back(make_event(bytes, 0, freeing_stream, true));
    }
    return result;
  };
}

/// Replaces a random one of `live` blocks with one of a new size. Step by step, it moves on to the next
/// stream.
auto random_sizes(std::size_t largest, std::size_t live, std::size_t streams = 1) {
  return [=](unsigned thread) {
    std::mt19937_64 random{thread + 1};
    script result{{}, {}, live, streams};
    for (std::size_t slot = 0; slot < live; ++slot) {
      result.prologue.push_back(make_event(log_uniform(random, largest), slot, slot % streams, false));
    }
    std::vector<event> current = result.prologue;
    const auto replace = [&](const event& next) {
      result.loop.push_back(freeing(current[next.slot]));
      result.loop.push_back(current[next.slot] = next);
    };
    for (std::size_t step = 0; step < std::max<std::size_t>(32768, 2 * live); ++step) {
      const std::size_t slot = random() % (live / streams) * streams + step % streams;
      replace(make_event(log_uniform(random, largest), slot, slot % streams, false));
    }
    std::vector<event> first = result.prologue;
    std::shuffle(first.begin(), first.end(), random);
    for (const event& next : first) replace(next);
    return result;
  };
}

/// Each stream first goes through blocks of up to 256 MiB, and frees them all.
template <class Write>
auto after_large_blocks(Write write) {
  return [=](unsigned thread) {
    script result = write(thread);
    std::mt19937_64 random{thread + 1};
    std::vector<event> earlier;
    for (std::size_t step = 0; step < 200 * result.streams; ++step) {
      earlier.push_back(make_event(MiB + log_uniform(random, 255 * MiB), 0, step % result.streams, false));
      earlier.push_back(freeing(earlier.back()));
    }
    result.prologue.insert(result.prologue.begin(), earlier.begin(), earlier.end());
    return result;
  };
}

script from_trace(const std::string& path) {
  const replay::trace trace = replay::read_trace(path);
  script result{{}, trace.events, trace.slots, trace.streams.size()};
  std::vector<event> last(trace.slots, make_event(0, 0, 0, true));
  for (const event& item : trace.events) last[item.slot] = item;
  for (const event& item : last) {
    if (!item.is_free) result.loop.push_back(freeing(item));
  }
  return result;
}

}  // namespace

std::vector<workload> all_workloads(const std::string& trace_folder) {
  std::vector<workload> all;
  const auto add = [&](const std::string& name, const auto& write) -> workload& {
    return all.emplace_back(workload{name, write});
  };
  add("4 KiB", pairs(4 * KiB));
  add("16 MiB", pairs(16 * MiB));
  add("random to 1 MiB", random_sizes(MiB, 1000));
  add("random to 64 MiB", random_sizes(64 * MiB, 1000)).measures_memory = true;
  add("8 streams in rotation", random_sizes(MiB, 1000, 8));
  add("8 threads", random_sizes(MiB, 200)).threads = 8;
  add("16 threads", random_sizes(MiB, 200)).threads = 16;

  add("4 KiB after large blocks", after_large_blocks(pairs(4 * KiB))).with_peers = false;
  add("random to 1 MiB after large blocks", after_large_blocks(random_sizes(MiB, 1000))).with_peers = false;
  add("8 streams after large blocks", after_large_blocks(random_sizes(MiB, 1000, 8))).with_peers = false;
  add("8 threads after large blocks", after_large_blocks(random_sizes(MiB, 200))).with_peers = false;
  all.back().threads = 8;

  std::set<std::filesystem::path> files;
  for (const auto& entry : std::filesystem::directory_iterator{trace_folder}) files.insert(entry.path());
  for (const std::filesystem::path& file : files) {
    const std::string name = file.filename();
    if (name.find(".csv") == std::string::npos) continue;
    workload& added = add(name.substr(0, name.find(".csv")), [file](unsigned) { return from_trace(file); });
    added.is_trace = added.measures_memory = true;
  }

  add("freed on another stream", pairs(4 * KiB, 1)).crossing = true;
  add("4 KiB on the default stream", [](unsigned thread) {
    script result = pairs(4 * KiB)(thread);
    result.on_default_stream = true;
    return result;
  });
  add("pinned 4 KiB", pairs(4 * KiB)).kind = memory::pinned;
  add("managed 4 KiB", pairs(4 * KiB)).kind = memory::managed;
  add("pinned synchronous", pairs(4 * KiB)).kind = memory::pinned_sync;
  add("with a kernel launch", pairs(4 * KiB)).launches = true;
  add("10000 live", random_sizes(MiB, 10'000)).with_peers = false;
  add("100000 live", random_sizes(MiB, 100'000)).with_peers = false;
  return all;
}

script streams_in_turn() {
  std::mt19937_64 random{1};
  std::vector<std::size_t> sizes;
  for (std::size_t left = 4096 * MiB; left != 0; left -= sizes.back()) {
    sizes.push_back(std::min(left, log_uniform(random, 64 * MiB)));
  }
  script result{{}, {}, sizes.size(), 4};
  for (std::size_t stream = 0; stream < result.streams; ++stream) {
    for (const bool is_free : {false, true}) {
      for (std::size_t slot = 0; slot < sizes.size(); ++slot)
        result.loop.push_back(make_event(sizes[slot], slot, stream, is_free));
    }
  }
  return result;
}

}  // namespace cupool::bench
