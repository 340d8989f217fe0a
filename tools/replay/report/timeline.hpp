// The chart of live, cached and reserved bytes.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>

#include "replay.hpp"
#include "report/markup.hpp"

namespace cupool::replay {

class timeline {
 public:
  /// `outcome` has samples. The horizontal axis is the trace's time if `by_time`, and else the event number.
  timeline(const trace& trace, const outcome& outcome, std::uint64_t limit, bool by_time)
      : trace_(trace), outcome_(outcome), limit_(limit), by_time_(by_time) {
    span_ = std::max(position(outcome.samples.back().event), by_time ? 1e-6 : 1.0);
    std::uint64_t most = 1024;
    for (const sample& each : outcome.samples)
      most = std::max({most, each.reserved, each.live + each.cached});
    if (limit / 2 > most) limit_ = 0;  // It would flatten the chart.
    top_ = static_cast<double>(std::max(most, limit_)) * 1.08;
  }

  [[nodiscard]] markup draw() const {
    const std::string floor = "H" + fixed(right, 1) + "V" + fixed(bottom, 1) + "Z";
    const auto path = [](const char* css_class, const std::string& data) {
      return tag("path", {{"class", css_class}, {"d", data}}, {});
    };
    const std::string reserved = steps([](const sample& s) { return s.reserved; });
    const markup content = byte_axis() + position_axis() + path("spare", reserved + floor) +
                           path("cached", steps([](const sample& s) { return s.live + s.cached; }) + floor) +
                           path("live", steps([](const sample& s) { return s.live; }) + floor) +
                           path("reserved", reserved) + markers() + read_outs();
    return drawing(by_time_ ? "by-time" : "by-event", "Live, cached and reserved bytes", bottom + 28,
                   content);
  }

 private:
  static constexpr double left = 64;
  static constexpr double right = drawing_width - 8;
  static constexpr double ceiling = 22;
  static constexpr double bottom = 290;

  [[nodiscard]] double position(std::size_t event) const {
    return by_time_ ? static_cast<double>(trace_.origins[event].microseconds) / 1e6
                    : static_cast<double>(event);
  }
  [[nodiscard]] double x_at(double at) const { return left + (right - left) * std::min(at / span_, 1.0); }
  [[nodiscard]] double x_of(std::size_t event) const { return x_at(position(event)); }
  [[nodiscard]] double y_of(std::uint64_t bytes) const {
    return bottom - (bottom - ceiling) * static_cast<double>(bytes) / top_;
  }

  template <class Value>
  [[nodiscard]] std::string steps(Value value) const {
    std::string data = "M" + fixed(left, 1) + " " + fixed(bottom, 1);
    std::string level;
    for (const sample& each : outcome_.samples) {
      const std::string next = fixed(y_of(value(each)), 1);
      if (next != level) data += "H" + fixed(x_of(each.event), 1) + "V" + next;
      level = next;
    }
    return data + "H" + fixed(right, 1);
  }

  static markup line(const char* css_class, double x1, double y1, double x2, double y2) {
    return tag("line", {{"class", css_class}, {"x1", x1}, {"y1", y1}, {"x2", x2}, {"y2", y2}}, {});
  }

  static markup label(const char* css_class, double x, double y, const char* anchor,
                      const std::string& text) {
    return tag("text", {{"class", css_class}, {"x", x}, {"y", y}, {"text-anchor", anchor}}, text);
  }

  [[nodiscard]] markup byte_axis() const {
    const int exponent = static_cast<int>(std::ceil(std::log2(top_ / 7)));
    const std::string unit = exponent < 10 ? " B" : std::string{' ', "KMGTPE"[exponent / 10 - 1]} + "iB";
    markup result;
    for (std::uint64_t i = 0; i < 8 && std::ldexp(static_cast<double>(i), exponent) < std::min(top_, 0x1p64);
         ++i) {
      const double y = y_of(i << exponent);
      result += line("grid", left, y, right, y);
      result +=
          label("axis", left - 8, y + 4, "end", i == 0 ? "0" : std::to_string(i << exponent % 10) + unit);
    }
    return result;
  }

  [[nodiscard]] markup position_axis() const {
    const double rough = std::max(span_ / 9, by_time_ ? 1e-6 : 1.0);
    const double decade = std::pow(10, std::floor(std::log10(rough) + 1e-9));
    const double factor = rough / decade;
    const double step = decade * (factor < 1.001 ? 1 : factor <= 2 ? 2 : factor <= 5 ? 5 : 10);
    const int decimals = std::max(0, static_cast<int>(std::ceil(-std::log10(step) - 1e-9)));
    markup result;
    for (int i = 0; i * step <= span_; ++i) {
      const double x = x_at(i * step);
      const std::string text =
          by_time_ ? fixed(i * step, decimals) + " s" : count_text(static_cast<std::uint64_t>(i * step));
      result += line("grid", x, bottom, x, bottom + 5);
      result += label("axis", x, bottom + 20, x > right - 30 ? "end" : "middle", text);
    }
    return result;
  }

  [[nodiscard]] markup markers() const {
    markup result;
    double previous = -drawing_width;
    for (const failure& each : trace_.failures) {
      if (each.next_event > outcome_.cupool.events) break;
      const double x = x_of(each.next_event == 0 ? 0 : each.next_event - 1);
      if (x - previous < 4) continue;
      previous = x;
      result += tag("circle", {{"class", "failure"}, {"cx", x}, {"cy", ceiling + 4}, {"r", 3.5}}, {});
    }
    if (limit_ != 0) {
      result += line("limit", left, y_of(limit_), right, y_of(limit_));
      result += label("alarm", left + 6, y_of(limit_) - 6, "start", "limit " + bytes_text(limit_));
    }
    const sample& moment = outcome_.map.state;
    const double x = x_of(moment.event);
    const bool fitted = outcome_.cupool.fitted;
    result += line("moment", x, ceiling - 4, x, bottom);
    result += label(fitted ? "peak" : "alarm", x, ceiling - 9,
                    x > right - 80  ? "end"
                    : x < left + 80 ? "start"
                                    : "middle",
                    fitted ? "live peak " + bytes_text(moment.live) : "out of memory");
    return result;
  }

  /// Strips that tell, under the pointer, the figures of their fullest moment.
  [[nodiscard]] markup read_outs() const {
    constexpr int strips = 168;
    constexpr double width = (right - left) / strips;
    markup result;
    auto next = outcome_.samples.begin();
    for (int i = 0; i < strips; ++i) {
      const double x = left + i * width;
      const sample* fullest = nullptr;
      for (; next != outcome_.samples.end() && (x_of(next->event) < x + width || i == strips - 1); ++next) {
        if (fullest == nullptr || next->live > fullest->live) fullest = &*next;
      }
      if (fullest == nullptr && next == outcome_.samples.begin()) continue;
      if (fullest == nullptr) fullest = &*(next - 1);
      const std::string text = "line " + std::to_string(trace_.origins[fullest->event].line) + ": live " +
                               bytes_text(fullest->live) + ", cached " + bytes_text(fullest->cached) +
                               ", reserved " + bytes_text(fullest->reserved);
      result +=
          tag("rect",
              {{"class", "strip"}, {"x", x}, {"y", ceiling}, {"width", width}, {"height", bottom - ceiling}},
              tag("title", text));
    }
    return result;
  }

  const trace& trace_;
  const outcome& outcome_;
  std::uint64_t limit_;
  bool by_time_;
  double span_ = 0;
  double top_ = 0;
};

}  // namespace cupool::replay
