// Numbers for people, and foreign text made safe for a terminal, JSON or HTML.
#pragma once

#include <array>
#include <cstdint>
#include <cstdio>
#include <cupool/detail/base/text.hpp>
#include <string>
#include <string_view>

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
  const auto lead = static_cast<unsigned char>(text.front());
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7f ? 1 : 0;
  const std::size_t length = lead >= 0xf0 ? 4 : lead >= 0xe0 ? 3 : 2;
  if (lead < 0xc2 || lead > 0xf4 || text.size() < length) return 0;
  std::uint32_t code = lead & (0x7fU >> length);
  for (const char c : text.substr(1, length - 1)) {
    if ((static_cast<unsigned char>(c) & 0xc0U) != 0x80) return 0;
    code = code << 6U | (static_cast<unsigned char>(c) & 0x3fU);
  }
  const std::uint32_t least = length == 4 ? 0x10000 : length == 3 ? 0x800 : 0xa0;
  return code >= least && code <= 0x10ffff && (code < 0xd800 || code > 0xdfff) ? length : 0;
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

inline std::string json_string(std::string_view text) {
  std::string result = "\"";
  for (const char c : printable(text)) {
    if (c == '"' || c == '\\') result += '\\';
    result += c;
  }
  return result + '"';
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
