// Lines of bounded length from text with any line ending.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

#include "reader/bad_input.hpp"
#include "reader/text_source.hpp"
#include "trace_reader.hpp"

namespace cupool::replay {

class line_source {
 public:
  explicit line_source(byte_source& bytes) : source_(bytes) {}

  /// The next line without its ending, valid until the next call.
  std::optional<std::string_view> next() {
    if (!available(1)) return std::nullopt;
    if (number_ == std::numeric_limits<std::uint32_t>::max()) throw bad_input("the file has too many lines");
    ++number_;
    const std::size_t length = read_line();
    const std::string_view rest = std::string_view{text_}.substr(position_);
    position_ += length;
    terminated_ = length < rest.size() && rest[length] != '\0';
    if (terminated_) {
      position_ += rest.substr(length, 2) == "\r\n" ? 2U : 1U;
    } else if (length < rest.size()) {
      last_line_ = rest.substr(0, length);
      skip_zeros();
      return last_line_;
    }
    return rest.substr(0, length);
  }

  /// The first text. Only before `next`.
  std::string start() {
    available(max_line_bytes);
    return text_;
  }

  /// The most bytes that a line may hold.
  [[nodiscard]] std::size_t limit() const { return limit_; }
  void set_limit(std::size_t bytes) { limit_ = bytes; }

  [[nodiscard]] std::uint32_t number() const { return number_; }

  /// False for a last line with no ending, which is what a crash leaves.
  [[nodiscard]] bool terminated() const { return terminated_; }

 private:
  /// Brings the line and its whole ending into `text_`, and returns its length.
  std::size_t read_line() {
    constexpr std::size_t longest_ending = 2;
    const auto ends_line = [](char c) { return c <= '\r' && (c == '\n' || c == '\r' || c == '\0'); };
    for (std::size_t length = 0;;) {
      available(length + max_line_bytes + longest_ending);
      const std::string_view rest = std::string_view{text_}.substr(position_);
      length =
          static_cast<std::size_t>(std::find_if(rest.begin() + length, rest.end(), ends_line) - rest.begin());
      if (length > limit_) throw bad_input("the line is longer than " + std::to_string(limit_) + " bytes");
      if (ended_ || length + longest_ending <= rest.size()) return length;
    }
  }

  /// A machine that loses power can leave zeros in place of a file's last pages.
  void skip_zeros() {
    if (number_ == 1) throw bad_input("this is not a text file: it holds a zero byte");
    while (available(1)) {
      if (text_.find_first_not_of('\0', position_) != std::string::npos) {
        throw bad_input("the line holds a zero byte: the file is damaged, or is not text");
      }
      position_ = text_.size();
    }
  }

  bool available(std::size_t count) {
    while (text_.size() - position_ < count && !ended_) refill();
    return text_.size() - position_ >= count;
  }

  void refill() {
    text_.erase(0, position_);
    position_ = 0;
    ended_ = !source_.append_to(text_);
  }

  text_source source_;
  std::string text_;
  std::string last_line_;
  std::size_t position_ = 0;
  std::size_t limit_ = max_line_bytes;
  std::uint32_t number_ = 0;
  bool terminated_ = true;
  bool ended_ = false;
};

}  // namespace cupool::replay
