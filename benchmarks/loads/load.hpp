// A load that presses an allocator with large blocks on many streams.
#pragma once

#include <benchmarks/programs/handles.hpp>
#include <chrono>
#include <functional>
#include <map>

namespace cupool::loads {

using programs::check;
using programs::provider;

inline constexpr std::size_t mebibyte = std::size_t{1} << 20;

using seconds = std::chrono::duration<double>;
using milliseconds = std::chrono::duration<double, std::milli>;
using stream_set = std::vector<programs::owned_stream>;
/// By the names that the report knows.
using figures = std::map<std::string, double>;

/// What keeps an allocator from having the whole card.
enum class shortage { none, limit, full_card };

struct load {
  std::string name;
  std::size_t streams;
  /// The longest that `run` lasts, if the allocator's calls return.
  seconds longest;
  /// Frees all that it allocates.
  std::function<figures(provider&, const stream_set&)> run;
  shortage short_by = shortage::none;
};

/// Eight threads, each with a stream, share out `queries` whose sizes drift.
load query_server(std::string name, unsigned queries, shortage short_by);
/// Each stream keeps replacing its blocks with ones of other sizes. The threads share the streams evenly.
load churn(std::string name, unsigned streams, unsigned threads, seconds length);
/// One stream allocates and another frees. The CPU's work overlaps theirs unless the allocator waits for
/// them.
load taking_turns(std::string name);
/// Six streams pass blocks on, behind a kernel that waits until the CPU has queued the whole step.
load behind_a_gate(std::string name);

inline double in_mebibytes(std::size_t bytes) { return static_cast<double>(bytes) / mebibyte; }

}  // namespace cupool::loads
