#include "summary.hpp"

#include <algorithm>
#include <initializer_list>
#include <limits>
#include <utility>

#include "text.hpp"

namespace cupool::replay {
namespace {

/// Raised when a member changes its meaning or goes; new members keep it.
constexpr int json_version = 1;

std::string ratio_text(const measurement& result) {
  if (result.live_peak == 0) return "-";
  return fixed(static_cast<double>(result.reserved_peak) / static_cast<double>(result.live_peak), 2);
}

const failure& largest_failure(const trace& trace) {
  return *std::max_element(trace.failures.begin(), trace.failures.end(), [](const auto& a, const auto& b) {
    return static_cast<double>(a.bytes) + static_cast<double>(a.live_bytes) <
           static_cast<double>(b.bytes) + static_cast<double>(b.live_bytes);
  });
}

std::string number(std::uint64_t value) { return std::to_string(value); }

std::string boolean(bool value) { return value ? "true" : "false"; }

/// Puts each item on its own line. Strings hold no line break, so nested values can be indented.
std::string enclose(char open, const std::vector<std::string>& items, char close) {
  std::string text{open};
  for (const std::string& item : items) {
    text += text.size() == 1 ? "\n  " : ",\n  ";
    for (const char c : item) text += c == '\n' ? "\n  " : std::string{c};
  }
  return text + (items.empty() ? "" : "\n") + close;
}

std::string object(std::initializer_list<std::pair<const char*, std::string>> members) {
  std::vector<std::string> items;
  for (const auto& [name, value] : members) items.push_back(json_string(name) + ": " + value);
  return enclose('{', items, '}');
}

std::string trace_json(const trace& trace, const options& options) {
  std::string worst = "null";
  if (!trace.failures.empty()) {
    const failure& largest = largest_failure(trace);
    worst = object({{"line", number(largest.line)},
                    {"requested_bytes", number(largest.bytes)},
                    {"live_bytes", number(largest.live_bytes)}});
  }
  return object({{"file", json_string(options.trace_path)},
                 {"events", number(trace.events.size())},
                 {"allocations", number(trace.allocations)},
                 {"threads", number(trace.threads.size())},
                 {"streams", number(trace.streams.size())},
                 {"live_peak_bytes", number(trace.live_peak)},
                 {"unmatched_frees", number(trace.unmatched_frees)},
                 {"unfreed_blocks", number(trace.unfreed_blocks)},
                 {"unfreed_bytes", number(trace.unfreed_bytes)},
                 {"failed_allocations", number(trace.failures.size())},
                 {"worst_failure", worst},
                 {"cut_short", boolean(trace.cut_short)}});
}

std::string pool_json(const options& options) {
  const bool keeps_all = options.release_threshold == std::numeric_limits<std::uint64_t>::max();
  return object({{"kind", json_string(name_of(options.pool))},
                 {"initial_pool_size", number(options.initial_pool_size)},
                 {"max_pool_size", options.max_pool_size == 0 ? "null" : number(options.max_pool_size)},
                 {"release_threshold", keeps_all ? "null" : number(options.release_threshold)},
                 {"cache", boolean(options.cache)},
                 {"shareable", boolean(options.shareable)},
                 {"backing", json_string(detail::name_of(options.backing))}});
}

std::string measurement_json(const trace& trace, const measurement& result) {
  return object({{"allocator", json_string(result.allocator)},
                 {"fitted", boolean(result.fitted)},
                 {"out_of_memory_line", result.fitted ? "null" : number(trace.origins[result.events].line)},
                 {"events", number(result.events)},
                 {"seconds", fixed(result.seconds, 9)},
                 {"warm_seconds", result.warm_seconds ? fixed(*result.warm_seconds, 9) : "null"},
                 {"live_peak_bytes", number(result.live_peak)},
                 {"reserved_peak_bytes", number(result.reserved_peak)},
                 {"driver_calls", number(result.driver_calls)}});
}

std::string aligned(const std::vector<std::vector<std::string>>& rows) {
  std::vector<std::size_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : rows) {
    text.append(row[0]).append(widths[0] - row[0].size(), ' ');
    for (std::size_t i = 1; i < row.size(); ++i)
      text.append(widths[i] - row[i].size() + 2, ' ').append(row[i]);
    text += '\n';
  }
  return text;
}

}  // namespace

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
                    bytes_text(worst.bytes) + " with " + bytes_text(worst.live_bytes) + " live.");
  }
  for (const measurement* result : {&outcome.cupool, &outcome.baseline}) {
    if (result->fitted) continue;
    notes.push_back(result->allocator + " ran out of memory on line " +
                    std::to_string(trace.origins[result->events].line) + ", at a request for " +
                    bytes_text(trace.events[result->events].bytes) + "; its figures end there.");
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
  if (trace.unfreed_blocks != 0) {
    text += "; " + count_text(trace.unfreed_blocks, "block") + " never freed (" +
            bytes_text(trace.unfreed_bytes) + ")";
  }
  if (trace.unmatched_frees != 0) {
    text += "; " + count_text(trace.unmatched_frees, "free") + " without an allocation";
  }
  return text;
}

std::string describe_driver(const outcome& outcome) {
  if (!outcome.gpu.empty()) return outcome.gpu;
  return "simulated. The cache is the real one; reserved bytes are a model's, and times are the simulator's.";
}

std::string table_text(const trace& trace, const options& options, const outcome& outcome) {
  std::string text = "Trace:  " + describe_trace(trace) + "\nPool:   " + describe_pool(options) +
                     "\nDriver: " + describe_driver(outcome) + "\n\n" + aligned(comparison(outcome));
  const auto notes = failure_notes(trace, options, outcome);
  if (!notes.empty()) text += '\n';
  for (const std::string& note : notes) text += note + '\n';
  return text;
}

std::string json_text(const trace& trace, const options& options, const outcome& outcome) {
  std::vector<std::string> warnings = trace.warnings;
  for (std::string& warning : warnings) warning = json_string(warning);
  const std::vector<std::string> results{measurement_json(trace, outcome.cupool),
                                         measurement_json(trace, outcome.baseline)};
  return object({{"version", number(json_version)},
                 {"simulated", boolean(options.simulate)},
                 {"gpu", options.simulate ? "null" : json_string(outcome.gpu)},
                 {"trace", trace_json(trace, options)},
                 {"pool", pool_json(options)},
                 {"results", enclose('[', results, ']')},
                 {"warnings", enclose('[', warnings, ']')}}) +
         '\n';
}

}  // namespace cupool::replay
