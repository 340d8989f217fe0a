// Numbers for people, and foreign text made safe for a terminal or HTML.
#pragma once

#include <array>
#include <cstdint>
#include <cstdio>
#include <cupool/detail/base/text.hpp>
#include <string>
#include <string_view>

#include "converter.hpp"

namespace cupool::replay {

inline std::string fixed(double value, int decimals) {
  std::array<char, 48> text{};
  std::snprintf(text.data(), text.size(), "%.*f", decimals, value);
  return text.data();
}

inline std::string count_text(std::uint64_t count) {
  std::string text = std::to_string(count);
  for (std::size_t at = text.size(); at > 3; at -= 3) text.insert(at - 3, ",");
  return text;
}

inline std::string count_text(std::uint64_t count, const std::string& noun) {
  return count_text(count) + " " + noun + (count == 1 ? "" : "s");
}

inline std::string bytes_text(std::uint64_t bytes) { return detail::readable_size(bytes, /*decimals=*/2); }

inline std::string seconds_text(double seconds) {
  if (seconds >= 1) return fixed(seconds, 2) + " s";
  if (seconds >= 1e-3) return fixed(seconds * 1e3, 1) + " ms";
  if (seconds >= 1e-5) return fixed(seconds * 1e6, 0) + " us";
  return count_text(static_cast<std::uint64_t>(seconds * 1e9)) + " ns";
}

/// The length of the printable UTF-8 character that begins `text`, or 0.
inline std::size_t printable_length(std::string_view text) {
  if (text.front() >= ' ' && text.front() <= '~') return 1;
  constexpr std::size_t longest_character = 4;
  constexpr wchar_t first_after_controls = 0xa0;
  constexpr wchar_t last_in_unicode = 0x10ffff;
  thread_local converter decoder{"UTF-8", "WCHAR_T"};
  wchar_t code = 0;
  const std::size_t length = decoder.convert(text.substr(0, longest_character), &code, sizeof code).read;
  return code >= first_after_controls && code <= last_in_unicode ? length : 0;
}

/// Valid UTF-8 with no control characters.
inline std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const std::size_t length = printable_length(text);
    result += length == 0 ? "?" : text.substr(0, length);
    text.remove_prefix(length == 0 ? 1 : length);
  }
  return result;
}

inline std::string html_text(std::string_view text) {
  std::string result;
  for (const char c : printable(text)) {
    if (std::string_view{"<>&\"'"}.find(c) == std::string_view::npos) {
      result += c;
    } else {
      result += "&#" + std::to_string(int{c}) + ";";
    }
  }
  return result;
}

}  // namespace cupool::replay
