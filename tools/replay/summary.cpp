#include "summary.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "scope_summary.hpp"
#include "text.hpp"

namespace cupool::replay {
namespace {

constexpr std::size_t column_gap = 2;

std::string ratio_text(const measurement& result) {
  if (result.live_peak == 0) return "-";
  return fixed(static_cast<double>(result.reserved_peak) / static_cast<double>(result.live_peak), 2);
}

std::vector<std::string> aligned(const std::vector<std::vector<std::string>>& rows) {
  std::vector<std::size_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::vector<std::string> lines;
  for (const auto& row : rows) {
    std::string& text = lines.emplace_back();
    text.append(row[0]).append(widths[0] - row[0].size(), ' ');
    for (std::size_t i = 1; i < row.size(); ++i)
      text.append(widths[i] - row[i].size() + column_gap, ' ').append(row[i]);
  }
  return lines;
}

/// The scope ends each line, since a terminal may give its characters any width.
std::string scope_table(const trace& trace) {
  constexpr std::size_t screenful = 12;
  scope_listing listing = list_scopes(trace, screenful, narrow_label);
  std::vector<std::string> labels;
  labels.reserve(listing.rows.size());
  for (auto& row : listing.rows) labels.push_back(std::exchange(row.front(), {}));
  const std::vector<std::string> figures = aligned(listing.rows);
  std::string text;
  for (std::size_t i = 0; i < labels.size(); ++i)
    text += figures[i].substr(column_gap) + "  " + labels[i] + '\n';
  return listing.rest.empty() ? text : text + listing.rest + '\n';
}

}  // namespace

const failure& largest_failure(const trace& trace) {
  return *std::max_element(trace.failures.begin(), trace.failures.end(), [](const auto& a, const auto& b) {
    return static_cast<double>(a.bytes) + static_cast<double>(a.live_bytes) <
           static_cast<double>(b.bytes) + static_cast<double>(b.live_bytes);
  });
}

std::vector<std::vector<std::string>> comparison(const outcome& outcome) {
  const bool simulated = outcome.gpu.empty();
  std::vector<std::vector<std::string>> rows{{"Allocator", simulated ? "Simulated time" : "Time", "Live peak",
                                              "Reserved peak", "Reserved/live", "Driver calls", "Fitted"}};
  if (!simulated) rows[0].insert(rows[0].begin() + 2, "Warm time");
  for (const measurement* result : {&outcome.cupool, &outcome.baseline}) {
    auto& row = rows.emplace_back(std::vector<std::string>{
        result->allocator, seconds_text(result->seconds), bytes_text(result->live_peak),
        bytes_text(result->reserved_peak), ratio_text(*result), count_text(result->driver_calls),
        result->fitted ? "yes" : "no"});
    if (!simulated)
      row.insert(row.begin() + 2, result->warm_seconds ? seconds_text(*result->warm_seconds) : "-");
  }
  return rows;
}

std::vector<std::string> failure_notes(const trace& trace, const options& options, const outcome& outcome) {
  std::vector<std::string> notes;
  if (!trace.failures.empty()) {
    const failure& worst = largest_failure(trace);
    notes.push_back("The traced job had " + count_text(trace.failures.size(), "failed allocation") +
                    ". The worst, on line " + std::to_string(worst.line) + ", asked for " +
                    bytes_text(worst.bytes) + in_scope_text(trace, worst.scope, wide_label) + " with " +
                    bytes_text(worst.live_bytes) +
                    (worst.scope == no_scope ? " live." : " live in the pool."));
  }
  for (const measurement* result : {&outcome.cupool, &outcome.baseline}) {
    if (result->fitted) continue;
    notes.push_back(result->allocator + " ran out of memory on line " +
                    std::to_string(trace.origins[result->events].line) + ", at a request for " +
                    bytes_text(trace.events[result->events].bytes) +
                    in_scope_text(trace, trace.scope_of(result->events), wide_label) +
                    "; its figures end there.");
  }
  if (outcome.cupool.overflowed != 0) {
    notes.push_back(count_text(outcome.cupool.overflowed, "allocation") + " overflowed, with at most " +
                    bytes_text(outcome.cupool.host_peak) + " on the host.");
  }
  if (options.max_pool_size != 0 && outcome.baseline.live_peak > options.max_pool_size) {
    notes.push_back(outcome.baseline.allocator +
                    " passed the limit: the driver rounds it up, and sets none on a managed pool.");
  }
  if (!outcome.cupool.fitted) {
    notes.push_back("No allocator can fit this trace in less than its live peak, " +
                    bytes_text(trace.live_peak) + ".");
  }
  return notes;
}

std::string describe_trace(const trace& trace) {
  std::string text = count_text(trace.events.size(), "event") + ", " +
                     count_text(trace.threads.size(), "thread") + ", " +
                     count_text(trace.streams.size(), "stream");
  if (!trace.scopes.empty()) text += ", " + count_text(trace.scopes.size(), "scope");
  if (trace.unfreed_blocks != 0) {
    text += "; " + count_text(trace.unfreed_blocks, "block") + " never freed (" +
            bytes_text(trace.unfreed_bytes) + ")";
  }
  if (trace.unmatched_frees != 0) {
    text += "; " + count_text(trace.unmatched_frees, "free") + " without an allocation";
  }
  return text;
}

std::string describe_pool(const options& options) {
  std::string text = name_of(options.pool);
  if (options.backing == backing::pages) text += ", on pages";
  if (options.backing == backing::plain) text += ", on plain allocations";
  if (options.initial_pool_size != 0) text += ", initial size " + bytes_text(options.initial_pool_size);
  if (options.max_pool_size != 0) text += ", at most " + bytes_text(options.max_pool_size);
  if (options.release_threshold != std::numeric_limits<std::uint64_t>::max()) {
    text += ", release threshold " + bytes_text(options.release_threshold);
  }
  if (options.overflow_size != 0) text += ", overflow of " + bytes_text(options.overflow_size);
  if (!options.cache) text += ", no cache";
  if (options.shareable) text += ", shareable";
  return text;
}

std::string describe_driver(const outcome& outcome) {
  if (!outcome.gpu.empty()) return outcome.gpu;
  return "simulated. The cache is the real one; reserved bytes are a model's, and times are the simulator's.";
}

std::string table_text(const trace& trace, const options& options, const outcome& outcome) {
  std::string text = "Trace:  " + describe_trace(trace) + "\nPool:   " + describe_pool(options) +
                     "\nDriver: " + describe_driver(outcome) + "\n\n";
  for (const std::string& line : aligned(comparison(outcome))) text += line + '\n';
  if (!trace.scopes.empty()) text += '\n' + scope_table(trace);
  const auto notes = failure_notes(trace, options, outcome);
  if (!notes.empty()) text += '\n';
  for (const std::string& note : notes) text += note + '\n';
  return text;
}

}  // namespace cupool::replay
