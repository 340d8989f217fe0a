// Reads the Scope column: "/tenant a/query 17". Any other text is one name, since users may have added a
// column of that title to a trace.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "reader/fields.hpp"

namespace cupool::replay {

class scope_field {
 public:
  /// Takes the field as the file has it, with any quotes. A name may end in blanks, so those that follow
  /// an unquoted path belong to it unless the file is `padded`.
  void read(std::string_view field, bool padded) {
    bytes_.clear();
    ends_.clear();
    text_ = trim(field);
    quoted_ = starts_with(text_, "\"");
    if (quoted_) {
      text_ = text_.substr(1, text_.size() - (text_.size() > 1 && text_.back() == '"' ? 2 : 1));
    } else if (!padded && !text_.empty()) {
      text_ = field.substr(static_cast<std::size_t>(text_.data() - field.data()));
    }
    if (text_.empty() || read_path()) return;
    bytes_.clear();
    for (std::size_t at = 0; at < text_.size();) at += read_letter(text_[at]);
    ends_.assign(1, bytes_.size());
  }

  /// 0 outside any scope.
  [[nodiscard]] std::size_t depth() const { return ends_.size(); }

  /// With its escapes undone. Level 0 is the outermost.
  [[nodiscard]] std::string_view name(std::size_t level) const {
    const std::size_t start = level == 0 ? 0 : ends_[level - 1];
    return std::string_view{bytes_}.substr(start, ends_[level] - start);
  }

  [[nodiscard]] std::string_view text() const { return text_; }
  [[nodiscard]] bool quoted() const { return quoted_; }

 private:
  bool read_path() {
    if (text_.front() != '/') return false;
    for (std::size_t at = 1; at < text_.size();) {
      const char c = text_[at];
      const std::size_t taken = c == '/'    ? end_name()
                                : c == '\\' ? read_escape(text_.substr(at + 1))
                                            : read_letter(c);
      if (taken == 0) return false;
      at += taken;
    }
    return end_name() != 0;
  }

  // These return how much of the text they take, or 0 if it is not a path.

  std::size_t read_letter(char c) {
    bytes_ += c;
    return c == '"' && quoted_ ? 2 : 1;
  }

  /// `rest` follows a backslash.
  std::size_t read_escape(std::string_view rest) {
    if (starts_with(rest, "\\") || starts_with(rest, "/")) return 1 + read_letter(rest.front());
    constexpr std::size_t length = 3;  // xNN
    if (rest.size() < length || !is_word(rest.substr(0, 1), "x")) return 0;
    const auto byte = whole_number(rest.substr(1, 2), 16);
    if (!byte) return 0;
    bytes_ += static_cast<char>(*byte);
    return 1 + length;
  }

  std::size_t end_name() {
    if (bytes_.size() == (ends_.empty() ? 0 : ends_.back())) return 0;
    ends_.push_back(bytes_.size());
    return 1;
  }

  std::string_view text_;
  std::string bytes_;  ///< The names, end to end.
  std::vector<std::size_t> ends_;
  bool quoted_ = false;
};

}  // namespace cupool::replay
