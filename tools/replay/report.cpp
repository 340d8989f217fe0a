#include "report.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "report/markup.hpp"
#include "report/segment_map.hpp"
#include "report/style.hpp"
#include "report/timeline.hpp"
#include "scope_summary.hpp"
#include "summary.hpp"

namespace cupool::replay {
namespace {

using rows = std::vector<std::vector<std::string>>;

constexpr std::size_t listed_blocks = 10;
constexpr std::size_t listed_scopes = 50;

/// A cell that is too long is clipped, except in a column of scopes, whose ends tell them apart.
markup table_of(const rows& cells) {
  markup body;
  for (const auto& row : cells) {
    markup line;
    const char* const kind = &row == cells.data() ? "th" : "td";
    for (std::size_t i = 0; i < row.size(); ++i) {
      line += cells[0][i] == scope_heading ? tag(kind, {{"class", "scope"}}, row[i]) : tag(kind, row[i]);
    }
    body += tag("tr", line);
  }
  return tag("div", {{"class", "scroll"}}, tag("table", body));
}

markup legend_key(const char* css_class, const char* meaning) {
  return tag("span", tag("i", {{"class", css_class}}, {}) + meaning);
}

std::string share_text(std::uint64_t part, std::uint64_t whole) {
  return fixed(100 * static_cast<double>(part) / static_cast<double>(std::max<std::uint64_t>(whole, 1)), 1) +
         "%";
}

class page {
 public:
  page(const trace& trace, const options& options, const outcome& outcome)
      : trace_(trace), options_(options), outcome_(outcome) {
    for (const mapped_segment& segment : outcome.map.segments) {
      for (const mapped_block& block : segment.blocks) {
        if (block.event) live_.push_back(*block.event);
        any_waiting_ = any_waiting_ || block.waiting;
      }
    }
    std::sort(live_.begin(), live_.end(), [&](std::size_t a, std::size_t b) {
      return std::pair{trace.events[b].bytes, a} < std::pair{trace.events[a].bytes, b};
    });
    for (std::size_t i = 0; i < std::min(listed_blocks, live_.size()); ++i) ranks_[live_[i]] = i + 1;
  }

  [[nodiscard]] markup draw() const {
    const std::string& path = options_.trace_path;
    const std::string name = path == "-" ? "standard input" : path.substr(path.rfind('/') + 1);
    const markup head =
        open_tag("meta", {{"charset", "utf-8"}}) +
        open_tag("meta", {{"name", "viewport"}, {"content", "width=device-width, initial-scale=1"}}) +
        open_tag("meta", {{"http-equiv", "Content-Security-Policy"},
                          {"content", "default-src 'none'; style-src 'unsafe-inline'"}}) +
        tag("title", name + " - cupool-replay") + tag("style", markup::trusted(report_style));
    markup body = tag("h1", "Memory of " + name) + introduction() + figures();
    if (!outcome_.samples.empty()) body += chart();
    if (!trace_.scopes.empty()) body += scopes();
    if (!outcome_.map.segments.empty()) body += segments();
    if (!live_.empty()) body += largest_blocks() + common_sizes();
    body += tag("h2", "Allocators") + table_of(comparison(outcome_));
    return markup::trusted("<!doctype html>\n") +
           tag("html", {{"lang", "en"}}, tag("head", head) + tag("body", body));
  }

 private:
  [[nodiscard]] std::string moment() const {
    return outcome_.cupool.fitted ? "at the peak" : "when memory ran out";
  }

  [[nodiscard]] markup introduction() const {
    markup result = trace_.title.empty() ? markup{} : tag("p", trace_.title);
    result += tag("p", describe_trace(trace_) + ". Pool: " + describe_pool(options_) + ".");
    result += tag("p", {{"class", options_.simulate ? "note" : ""}}, "Driver: " + describe_driver(outcome_));
    for (const std::string& note : failure_notes(trace_, options_, outcome_))
      result += tag("p", {{"class", "problem"}}, note);
    for (const std::string& note : trace_.warnings)
      result += tag("p", {{"class", "note"}}, "Warning: " + note);
    return result;
  }

  [[nodiscard]] markup figures() const {
    const auto figure = [](const std::string& name, const std::string& value) {
      return tag("div", markup{name} + tag("b", value));
    };
    const measurement& result = outcome_.cupool;
    return tag("div", {{"class", "figures"}},
               figure("Live peak", bytes_text(result.live_peak)) +
                   figure("Cached " + moment(), bytes_text(outcome_.map.state.cached)) +
                   figure("Reserved peak", bytes_text(result.reserved_peak)) +
                   figure("Driver calls", count_text(result.driver_calls)));
  }

  [[nodiscard]] markup chart() const {
    markup keys = legend_key("live", "live: held by the program") +
                  legend_key("cached", "cached: free, in cupool") +
                  legend_key("reserved", "reserved: all that the pool holds");
    if (!trace_.failures.empty()) keys += legend_key("failure", "failed in the trace");
    markup content = tag("h2", trace_.timed ? "Bytes over time" : "Bytes by event number") +
                     tag("div", {{"class", "legend"}}, keys);
    if (trace_.timed) {
      content += open_tag("input", {{"type", "radio"}, {"name", "axis"}, {"id", "time"}, {"checked", ""}}) +
                 tag("label", {{"for", "time"}}, "by time") +
                 open_tag("input", {{"type", "radio"}, {"name", "axis"}, {"id", "event"}}) +
                 tag("label", {{"for", "event"}}, "by event") +
                 timeline{trace_, outcome_, options_.max_pool_size, true}.draw();
    }
    return tag("section", content + timeline{trace_, outcome_, options_.max_pool_size, false}.draw());
  }

  [[nodiscard]] markup scopes() const {
    const scope_listing listing = list_scopes(trace_, listed_scopes, wide_label);
    return tag("h2", "Scopes") +
           tag("p", "Over the whole trace. A scope's figures include the scopes inside it.") +
           table_of(listing.rows) + (listing.rest.empty() ? markup{} : tag("p", listing.rest));
  }

  [[nodiscard]] markup segments() const {
    std::vector<const mapped_segment*> all;
    all.reserve(outcome_.map.segments.size());
    for (const mapped_segment& segment : outcome_.map.segments) all.push_back(&segment);
    std::stable_sort(all.begin(), all.end(), [](const mapped_segment* a, const mapped_segment* b) {
      return a->stream != b->stream ? a->stream < b->stream : a->bytes > b->bytes;
    });
    const segment_map whole{trace_, all, static_cast<int>(std::clamp<std::size_t>(all.size(), 2, 10)),
                            ranks_};
    markup keys = legend_key("live", "live") + legend_key("cached", "cached");
    if (any_waiting_) keys += legend_key("waiting", "freed, waiting for queued work");
    markup result =
        tag("h2", "Segments " + moment()) +
        tag("p", count_text(all.size(), "segment") + " end to end, by stream and size; a row is " +
                     bytes_text(whole.row_bytes()) + ". Point at a block for its details.") +
        tag("div", {{"class", "legend"}}, keys + legend_key("edge", "start of a segment")) + whole.draw();

    std::vector<const mapped_segment*> narrow;
    std::copy_if(all.begin(), all.end(), std::back_inserter(narrow),
                 [&](const mapped_segment* segment) { return whole.width_of(segment->bytes) < 12; });
    if (narrow.empty() || narrow.size() == all.size()) return result;
    const segment_map magnified{trace_, narrow, narrow.size() > 4 ? 2 : 1, ranks_};
    return result +
           tag("p", "Magnified, the " + count_text(narrow.size(), "segment") +
                        " too small to see above; a row is " + bytes_text(magnified.row_bytes()) + ".") +
           magnified.draw();
  }

  [[nodiscard]] std::string when(std::size_t event) const {
    const origin& from = trace_.origins[event];
    const std::string line = "line " + std::to_string(from.line);
    return trace_.timed ? line + ", " + fixed(static_cast<double>(from.microseconds) / 1e6, 3) + " s" : line;
  }

  /// From each listed block's allocation to its free, if it has one.
  [[nodiscard]] std::map<std::size_t, std::size_t> frees() const {
    std::map<std::uint32_t, std::size_t> open;
    for (const auto& entry : ranks_) open[trace_.events[entry.first].slot] = entry.first;
    std::map<std::size_t, std::size_t> result;
    for (std::size_t i = outcome_.map.state.event + 1; i < trace_.events.size() && !open.empty(); ++i) {
      if (const auto block = open.extract(trace_.events[i].slot)) result[block.mapped()] = i;
    }
    return result;
  }

  [[nodiscard]] markup largest_blocks() const {
    const auto freed = frees();
    rows cells{{"On the map", "Size", "Share of live", "Stream", "Thread", "Allocated", "Freed"}};
    if (!trace_.scopes.empty()) cells[0].emplace_back(scope_heading);
    for (std::size_t i = 0; i < ranks_.size(); ++i) {
      const std::size_t index = live_[i];
      const event& block = trace_.events[index];
      cells.push_back({std::to_string(i + 1), bytes_text(block.bytes),
                       share_text(block.bytes, outcome_.map.state.live), trace_.streams[block.stream].name,
                       trace_.threads[trace_.origins[index].thread], when(index),
                       freed.count(index) != 0 ? when(freed.at(index)) : "never"});
      if (!trace_.scopes.empty())
        cells.back().push_back(scope_label(trace_, trace_.scope_of(index), wide_label));
    }
    return tag("h2", "Largest blocks " + moment()) +
           tag("p",
               count_text(live_.size(), "block") + " live after " + when(outcome_.map.state.event) + ".") +
           table_of(cells);
  }

  /// Many equal blocks, such as one for each layer, often outweigh the largest.
  [[nodiscard]] markup common_sizes() const {
    std::map<std::uint64_t, std::uint64_t> totals;
    for (const std::size_t index : live_) totals[trace_.events[index].bytes] += trace_.events[index].bytes;
    std::vector<std::pair<std::uint64_t, std::uint64_t>> sizes{totals.rbegin(), totals.rend()};
    std::stable_sort(sizes.begin(), sizes.end(),
                     [](const auto& a, const auto& b) { return a.second > b.second; });
    sizes.resize(std::min(sizes.size(), listed_blocks));
    rows cells{{"Size", "Bytes", "Blocks", "Together", "Share of live"}};
    for (const auto& [size, total] : sizes) {
      cells.push_back({bytes_text(size), count_text(size), count_text(total / size), bytes_text(total),
                       share_text(total, outcome_.map.state.live)});
    }
    return tag("h2", "Sizes that hold the most " + moment()) + table_of(cells);
  }

  const trace& trace_;
  const options& options_;
  const outcome& outcome_;
  std::vector<std::size_t> live_;  // The allocations of the map's live blocks, largest first.
  std::map<std::size_t, std::size_t> ranks_;
  bool any_waiting_ = false;
};

}  // namespace

std::string report_html(const trace& trace, const options& options, const outcome& outcome) {
  return page{trace, options, outcome}.draw().html() + '\n';
}

}  // namespace cupool::replay
