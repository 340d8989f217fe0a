// Finds a trace's header, and turns the lines below it into rows.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "reader/fields.hpp"
#include "reader/line_source.hpp"
#include "reader/row.hpp"

namespace cupool::replay {

class table {
 public:
  /// Reads up to and including the header.
  explicit table(line_source& lines) : lines_(lines) {
    constexpr std::uint32_t most_lines_above = 1000;
    while (const auto line = lines_.next()) {
      if (take_header(*line)) return;
      if (title_.empty()) take_title(trim(*line));
      if (lines_.number() > most_lines_above) break;
    }
    throw bad_input(lines_.number() == 0
                        ? "it is empty"
                        : "no header up to here: a trace begins with Thread,Time,Action,Pointer,Size,Stream");
  }

  std::optional<row> next() {
    while (auto line = lines_.next()) {
      // A row can begin with a spreadsheet's "#N/A", and must not vanish as a comment.
      const bool remark = starts_with(trim(*line), "#") || starts_with(*line, "```");
      if (!split_row(*line)) {
        if (remark) continue;
        cut_short_ = !lines_.terminated();
        if (cut_short_) break;
        line = split_across_lines(*line);
      }
      if (is_blank_row()) continue;
      try {
        return parse_row(*line);
      } catch (const bad_input&) {
        if (remark && !starts_with(field(pointer_column), "0x")) continue;
        if (take_header(*line)) continue;  // Joined files repeat it.
        if (lines_.terminated()) throw;
        cut_short_ = true;
      }
    }
    return std::nullopt;
  }

  [[nodiscard]] const std::string& title() const { return title_; }
  [[nodiscard]] bool has_streams() const { return index_[stream_column] != absent; }

  /// Whether the last line was an unfinished row, which was dropped.
  [[nodiscard]] bool cut_short() const { return cut_short_; }

 private:
  using column_index = std::array<std::size_t, column_count>;
  static constexpr std::array<std::string_view, column_count> names{"thread", "time",   "action", "pointer",
                                                                    "size",   "stream", "scope"};
  static constexpr std::size_t absent = std::string_view::npos;

  void take_title(std::string_view line) {
    if (!starts_with(line, "sep=")) title_ = line.substr(0, line.find_last_not_of(",;\t|") + 1);
  }

  bool take_header(std::string_view line) {
    while (starts_with(line, "\xEF\xBB\xBF")) line.remove_prefix(3);
    for (const char separator : {',', ';', '\t', '|', ' '}) {
      if (!split(line, separator, fields_)) continue;
      const auto count = [&](std::string_view name) {
        return std::count_if(fields_.begin(), fields_.end(), [&](auto text) { return is_word(text, name); });
      };
      const auto known = std::count_if(names.begin(), names.begin() + scope_column, count);
      const bool complete = count("action") != 0 && count("pointer") != 0 && count("size") != 0;
      if (!complete && (known < 4 || separator == ' ')) continue;  // A title may use some of these words.
      index_ = find_columns();
      last_column_ = rightmost_column();
      separator_ = separator;
      width_ = fields_.size();
      padded_ = is_padded(line);
      omits_scopes_ = false;
      scope_ = {};
      lines_.set_limit(has_scopes() ? max_scoped_line_bytes : max_line_bytes);
      return true;
    }
    return false;
  }

  [[nodiscard]] bool has_scopes() const { return index_[scope_column] != absent; }

  /// Whether a header has blanks around its fields.
  [[nodiscard]] bool is_padded(std::string_view header) const {
    for (std::size_t at = 0; at < header.size();) {
      const std::string_view title = header.substr(at, header.find(separator_, at) - at);
      if (trim(title).size() != title.size()) return true;
      at += title.size() + 1;
    }
    return false;
  }

  [[nodiscard]] column_index find_columns() const {
    column_index index{};
    index.fill(absent);
    for (std::size_t c = 0; c < column_count; ++c) {
      for (std::size_t i = 0; i < fields_.size(); ++i) {
        if (!is_word(fields_[i], names[c])) continue;
        if (index[c] != absent) throw bad_input("the header has two " + cite(fields_[i]) + " columns");
        index[c] = i;
      }
    }
    for (const column needed : {action_column, pointer_column, size_column}) {
      if (index[needed] == absent) throw bad_input("the header has no " + cite(names[needed]) + " column");
    }
    return index;
  }

  [[nodiscard]] column rightmost_column() const {
    column rightmost = action_column;
    for (const column each : {thread_column, time_column, pointer_column, size_column, stream_column}) {
      if (index_[each] != absent && index_[each] > index_[rightmost]) rightmost = each;
    }
    return rightmost;
  }

  bool split_row(std::string_view line) { return split(line, separator_, fields_, index_[scope_column]); }

  [[nodiscard]] bool is_blank_row() const {
    for (std::size_t i = 0; i < fields_.size(); ++i) {
      if (!(i == index_[scope_column] ? unwrap(fields_[i]) : fields_[i]).empty()) return false;
    }
    return true;
  }

  /// A quoted field, such as a note in an added column, may hold line breaks.
  std::string_view split_across_lines(std::string_view first) {
    constexpr std::uint32_t most_breaks = max_line_bytes;  // Each costs a pass over the row so far.
    const std::uint32_t start = lines_.number();
    joined_ = first;
    do {
      if (fields_.size() == index_[scope_column]) throw bad_input("Scope has no closing quote on its line");
      const auto line = lines_.next();
      if (!line || joined_.size() + line->size() > lines_.limit() || lines_.number() - start > most_breaks) {
        throw bad_input("a quote on line " + std::to_string(start) + " is never closed");
      }
      joined_.append(" ").append(*line);
    } while (!split_row(joined_));
    return joined_;
  }

  [[nodiscard]] std::string_view field(column which) const {
    return index_[which] < fields_.size() ? fields_[index_[which]] : std::string_view{};
  }

  void check_width() const {
    if (fields_.size() == width_) return;
    const auto missing = [&](std::size_t i) { return i != absent && i >= fields_.size(); };
    const auto extra = fields_.begin() + static_cast<std::ptrdiff_t>(std::min(width_, fields_.size()));
    // Some programs drop an empty last field. Where no row above did, a last row without it was cut.
    const bool may_lack_scope = lines_.terminated() || omits_scopes_;
    if (std::any_of(index_.begin(), index_.begin() + scope_column, missing) ||
        (missing(index_[scope_column]) && !may_lack_scope) ||
        std::any_of(extra, fields_.end(), [](auto text) { return !text.empty(); })) {
      throw bad_input("the header has " + std::to_string(width_) + " fields, and this row has " +
                      std::to_string(fields_.size()));
    }
  }

  [[nodiscard]] row parse_row(std::string_view line) {
    check_width();
    const action what = parse_action(field(action_column));
    if (has_scopes()) {
      scope_.read(field(scope_column), padded_);
      omits_scopes_ = omits_scopes_ || index_[scope_column] >= fields_.size();
    }
    return {
        field(thread_column),
        field(time_column),
        what,
        what == action::failure ? 0 : parse_address(field(pointer_column), "Pointer"),
        parse_size(field(size_column)),
        has_streams() ? parse_address(field(stream_column), "Stream") : 0,
        &scope_,
        last_column_,
        field(last_column_),
        !lines_.terminated() && index_[last_column_] + 1 == fields_.size() && !ends_with(trim(line), "\""),
        !lines_.terminated() && has_scopes() && index_[scope_column] + 1 >= fields_.size()};
  }

  static action parse_action(std::string_view text) {
    if (is_word(text, "allocate")) return action::allocate;
    if (is_word(text, "free") || is_word(text, "deallocate")) return action::free;
    if (is_word(text, "allocate failure")) return action::failure;
    throw bad_input("Action is " + cite(text) + ": expected allocate, free or allocate failure");
  }

  line_source& lines_;
  std::vector<std::string_view> fields_;
  scope_field scope_;
  std::string joined_;
  std::string title_;
  column_index index_{};
  column last_column_ = stream_column;
  std::size_t width_ = 0;
  char separator_ = ',';
  bool padded_ = false;
  bool omits_scopes_ = false;  ///< Whether a row below this header ended before its Scope.
  bool cut_short_ = false;
};

}  // namespace cupool::replay
