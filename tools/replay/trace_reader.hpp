// Reads an allocation trace, cupool's or RMM's, into a form that a loop can replay with no look-ups.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "scope.hpp"

namespace cupool::replay {

/// A longer line is refused without being read to its end.
inline constexpr std::size_t max_line_bytes = 4096;

/// The same below a header with a Scope column. It holds 20,000 levels of the longest names, all escaped.
inline constexpr std::size_t max_scoped_line_bytes = std::size_t{16} << 20U;

/// One allocation, or the free of an earlier one. Both have the same `bytes`, never zero, and `slot`.
struct event {
  std::uint64_t bytes;
  std::uint32_t slot;         ///< Below `trace::slots`. Names the block while it lives, and is reused after.
  std::uint32_t stream : 31;  ///< Index into `trace::streams`.
  bool is_free : 1;
};

/// Where in the file an event came from.
struct origin {
  std::int64_t microseconds;  ///< Since the first row. Never decreases; meaningless unless `trace::timed`.
  std::uint32_t line;
  std::uint32_t thread;  ///< Index into `trace::threads`.
};

enum class stream_kind : std::uint8_t { created, legacy, per_thread, synchronous };

struct stream_info {
  stream_kind kind;
  std::string name;
};

/// An `allocate failure` row.
struct failure {
  std::uint64_t bytes;
  std::uint64_t live_bytes;
  std::size_t next_event;
  std::uint32_t line;
  std::uint32_t scope = no_scope;
};

struct trace {
  std::vector<event> events;
  std::vector<origin> origins;  ///< One for each event.
  std::vector<stream_info> streams;
  std::vector<std::string> threads;
  std::vector<failure> failures;
  std::deque<scope> scopes;                 ///< In order of appearance, so a parent is before its children.
  std::vector<std::uint32_t> event_scopes;  ///< Ends with the last event that has a scope: use `scope_of`.
  std::vector<std::string> warnings;
  std::string title;  ///< The first text above the header.
  std::size_t slots = 0;
  std::uint64_t allocations = 0;
  std::uint64_t live_peak = 0;
  std::size_t peak_event = 0;         ///< The allocation that first reached `live_peak`.
  std::uint64_t unmatched_frees = 0;  ///< These are not in `events`.
  std::uint64_t unfreed_blocks = 0;
  std::uint64_t unfreed_bytes = 0;
  bool timed = false;
  bool cut_short = false;

  /// The innermost scope of the block that an event allocates or frees: an index into `scopes`, or
  /// `no_scope`.
  [[nodiscard]] std::uint32_t scope_of(std::size_t event_index) const {
    return event_index < event_scopes.size() ? event_scopes[event_index] : no_scope;
  }
};

struct read_options {
  /// Also turns each `allocate failure` row into an allocation that is freed at once.
  bool retry_failures = false;
  /// Called now and then with the events so far and the part of the file read, negative if unknown.
  std::function<void(std::size_t events, double part)> progress;
};

/// Says "file:line: cause".
class trace_error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Reads `path`, or standard input for "-". Either may be compressed with xz, gzip or zstd.
trace read_trace(const std::string& path, const read_options& options = {});

}  // namespace cupool::replay
