// The text of a file: UTF-16 becomes UTF-8, and any other bytes stay as they are.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "converter.hpp"
#include "reader/byte_source.hpp"

namespace cupool::replay {

class text_source {
 public:
  explicit text_source(byte_source& bytes) : bytes_(bytes), ahead_(bytes.read()) {
    const std::string_view mark = ahead_.substr(0, 2);
    if (mark == "\xFF\xFE" || mark == "\xFE\xFF") utf16_.emplace("UTF-16", "UTF-8");
  }

  /// Returns false at the end.
  bool append_to(std::string& text) {
    if (ahead_.empty()) ahead_ = bytes_.read();
    if (ahead_.empty()) return false;
    (utf16_ ? undecoded_ : text) += ahead_;
    ahead_ = {};
    if (utf16_) decode_into(text);
    return true;
  }

 private:
  /// A character that is not yet complete stays in `undecoded_`. Half of a surrogate pair becomes "?".
  void decode_into(std::string& text) {
    std::string decoded(2 * undecoded_.size(), '\0');
    std::string_view rest = undecoded_;
    for (;; rest.remove_prefix(sizeof(char16_t))) {
      const auto done = utf16_->convert(rest, decoded.data(), decoded.size());
      text.append(decoded, 0, done.written);
      rest.remove_prefix(done.read);
      if (!done.invalid) break;
      text += '?';
    }
    undecoded_.erase(0, undecoded_.size() - rest.size());
  }

  byte_source& bytes_;
  std::string_view ahead_;
  std::optional<converter> utf16_;
  std::string undecoded_;
};

}  // namespace cupool::replay
