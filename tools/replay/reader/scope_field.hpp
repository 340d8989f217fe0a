// Reads the Scope column: "/tenant a/query 17".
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
      if (closing_quote(text_, 0) != text_.size() - 1) refuse("text follows its closing quote");
      text_ = text_.substr(1, text_.size() - 2);
    } else if (!padded && !text_.empty()) {
      text_ = field.substr(static_cast<std::size_t>(text_.data() - field.data()));
    }
    if (!text_.empty()) read_names();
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
  void read_names() {
    if (text_.front() != '/') refuse("expected nothing, or a path such as \"/tenant a/query 17\"");
    for (std::size_t at = 1; at < text_.size(); ++at) {
      const char c = text_[at];
      if (c == '/') {
        end_name();
      } else if (c == '\\') {
        at += read_escape(text_.substr(at + 1));
      } else {
        bytes_ += c;
        if (c == '"' && quoted_) ++at;
      }
    }
    end_name();
  }

  /// `rest` follows a backslash. Returns how much of it the escape takes.
  std::size_t read_escape(std::string_view rest) {
    if (starts_with(rest, "\\") || starts_with(rest, "/")) {
      bytes_ += rest.front();
      return 1;
    }
    constexpr std::size_t length = 3;  // xNN
    if (rest.size() >= length && is_word(rest.substr(0, 1), "x")) {
      if (const auto byte = whole_number(rest.substr(1, 2), 16)) {
        bytes_ += static_cast<char>(*byte);
        return length;
      }
    }
    refuse("name " + std::to_string(depth() + 1) + R"( has a \ that does not begin \\, \/ or \xNN)");
  }

  void end_name() {
    if (bytes_.size() == (ends_.empty() ? 0 : ends_.back())) {
      refuse("name " + std::to_string(depth() + 1) + " is empty");
    }
    ends_.push_back(bytes_.size());
  }

  [[noreturn]] void refuse(const std::string& cause) const {
    throw bad_input("Scope is " + cite(text_) + ": " + cause);
  }

  std::string_view text_;
  std::string bytes_;  ///< The names, end to end.
  std::vector<std::size_t> ends_;
  bool quoted_ = false;
};

}  // namespace cupool::replay
