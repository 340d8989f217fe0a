// Draws segments end to end in rows, like text, so that area stands for bytes.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <vector>

#include "replay.hpp"
#include "report/markup.hpp"
#include "scope_summary.hpp"

namespace cupool::replay {

/// The drawing's size is bounded: neighbours too narrow to see are drawn as one patch, in proportion.
class segment_map {
 public:
  /// `ranks` numbers some blocks, by the event that allocated them.
  segment_map(const trace& trace, const std::vector<const mapped_segment*>& segments, int rows,
              const std::map<std::size_t, std::size_t>& ranks)
      : trace_(trace), ranks_(ranks), rows_(rows) {
    double bytes = 0;
    for (const mapped_segment* segment : segments) bytes += static_cast<double>(segment->bytes);
    scale_ = drawing_width * rows / bytes;
    for (const mapped_segment* segment : segments) add(*segment);
    flush();
  }

  [[nodiscard]] markup draw() const {
    return drawing("map", "Segments and their blocks", rows_ * row_pitch, blocks_ + overlay_);
  }

  [[nodiscard]] double width_of(std::uint64_t bytes) const { return static_cast<double>(bytes) * scale_; }
  [[nodiscard]] std::uint64_t row_bytes() const { return static_cast<std::uint64_t>(drawing_width / scale_); }

 private:
  static constexpr double row_height = 20;
  static constexpr double row_pitch = 26;
  static constexpr double narrowest = 3;

  struct patch {
    std::uint64_t live = 0;
    std::uint64_t cached = 0;
    std::uint64_t blocks = 0;
  };

  void add(const mapped_segment& segment) {
    const bool visible = width_of(segment.bytes) >= 2 * narrowest;
    if (visible) {
      flush();
      const double row = std::floor((at_ + 0.01) / drawing_width);
      const double x = std::max(at_ - row * drawing_width, 0.0);
      overlay_ +=
          tag("rect",
              {{"class", "edge"}, {"x", x}, {"y", row * row_pitch}, {"width", 2}, {"height", row_height + 4}},
              {});
    }
    const std::string place = " in a segment of " + bytes_text(segment.bytes) + ", stream " + segment.stream;
    for (const mapped_block& block : segment.blocks) {
      if (width_of(block.bytes) < narrowest) {
        (block.event ? pending_.live : pending_.cached) += block.bytes;
        ++pending_.blocks;
        if (width_of(pending_.live + pending_.cached) >= narrowest) flush();
      } else {
        flush();
        add(block, place);
      }
    }
    if (visible) flush();
  }

  void add(const mapped_block& block, const std::string& place) {
    std::string text = bytes_text(block.bytes);
    if (!block.event) {
      const char* state = block.waiting ? "waiting" : "cached";
      paint(state, block.bytes, text + " " + state + place, {});
      return;
    }
    const auto rank = ranks_.find(*block.event);
    text += " live since line " + std::to_string(trace_.origins[*block.event].line) +
            in_scope_text(trace_, trace_.scope_of(*block.event), narrow_label) + ",";
    paint("live block", block.bytes, text + place, rank == ranks_.end() ? "" : std::to_string(rank->second));
  }

  void flush() {
    const std::string text = count_text(pending_.blocks, "small block") + ": " + bytes_text(pending_.live) +
                             " live, " + bytes_text(pending_.cached) + " cached";
    paint("live", pending_.live, text, {});
    paint("cached", pending_.cached, text, {});
    pending_ = {};
  }

  /// Continues on the next row if it must.
  void paint(const char* css_class, std::uint64_t bytes, const std::string& tip, std::string number) {
    const double end = at_ + width_of(bytes);
    while (end - at_ > 0.05) {
      const double row = std::floor((at_ + 0.01) / drawing_width);
      const double x = at_ - row * drawing_width;
      const double width = std::min(end - at_, drawing_width - x);
      const double y = row * row_pitch + 2;
      blocks_ +=
          tag("rect", {{"class", css_class}, {"x", x}, {"y", y}, {"width", width}, {"height", row_height}},
              tag("title", tip));
      if (!number.empty() && width >= 18) {
        overlay_ += tag("text", {{"class", "rank"}, {"x", x + width / 2}, {"y", y + 14}}, number);
        number.clear();
      }
      at_ += width;
    }
    at_ = end;
  }

  const trace& trace_;
  const std::map<std::size_t, std::size_t>& ranks_;
  int rows_;
  double scale_ = 0;
  double at_ = 0;
  patch pending_;
  markup blocks_;
  markup overlay_;
};

}  // namespace cupool::replay
