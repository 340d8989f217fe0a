// Splits a line into fields, and reads the values that a trace holds. What every row calls is flattened:
// the reader exhausts GCC's allowance for inlining, and a replay would take half as long again.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "reader/bad_input.hpp"

namespace cupool::replay {

inline constexpr std::int64_t microseconds_per_second = 1'000'000;

inline bool is_digit(char c) { return c >= '0' && c <= '9'; }

inline bool starts_with(std::string_view text, std::string_view head) {
  return text.substr(0, head.size()) == head;
}

inline bool ends_with(std::string_view text, std::string_view tail) {
  return text.size() >= tail.size() && text.substr(text.size() - tail.size()) == tail;
}

/// `word` is in lower case.
[[gnu::flatten]] inline bool is_word(std::string_view text, std::string_view word) {
  return std::equal(text.begin(), text.end(), word.begin(), word.end(),
                    [](char a, char b) { return (a >= 'A' && a <= 'Z' ? a - 'A' + 'a' : a) == b; });
}

/// Drops blanks, with the no-break spaces and byte-order marks that copying and joining files leave.
[[gnu::flatten]] inline std::string_view trim(std::string_view text) {
  const auto plain = [](char c) { return c > ' ' && c <= '~'; };
  for (std::size_t before = 0; before != text.size();) {
    if (text.empty() || (plain(text.front()) && plain(text.back()))) break;
    before = text.size();
    for (const std::string_view blank : {" ", "\t", "\xC2\xA0", "\xE2\x80\x8B", "\xEF\xBB\xBF"}) {
      if (starts_with(text, blank)) text.remove_prefix(blank.size());
      if (ends_with(text, blank)) text.remove_suffix(blank.size());
    }
  }
  return text;
}

/// `text` for a message: short, and with nothing that a terminal would act on.
inline std::string cite(std::string_view text) {
  constexpr std::size_t longest = 40;
  std::string shown{text.substr(0, longest)};
  for (char& c : shown) c = c >= ' ' && c <= '~' ? c : '?';
  return '"' + shown + (text.size() > longest ? "...\"" : "\"");
}

/// The index of the quote that closes the one at `open`, past any doubled quotes.
inline std::size_t closing_quote(std::string_view line, std::size_t open) {
  std::size_t at = line.find('"', open + 1);
  while (at != std::string_view::npos && line.substr(at, 2) == "\"\"") at = line.find('"', at + 2);
  return at;
}

/// Drops the blanks and quotes around a field.
inline std::string_view unwrap(std::string_view field) {
  field = trim(field);
  const bool quoted = field.size() >= 2 && field.front() == '"' && field.back() == '"';
  return quoted ? trim(field.substr(1, field.size() - 2)) : field;
}

/// Returns false if a quoted field is still open at the end. A blank `separator` stands for a run of blanks.
/// The field at index `verbatim` keeps its quotes and the blanks at its end.
[[gnu::flatten]] inline bool split(std::string_view line, char separator,
                                   std::vector<std::string_view>& fields,
                                   std::size_t verbatim = std::string_view::npos) {
  fields.clear();
  for (std::size_t at = 0; at <= line.size();) {
    while (at < line.size() && line[at] == ' ') ++at;
    const bool keep = fields.size() == verbatim;
    if (keep) {
      const std::string_view start = trim(line.substr(at, line.find(separator, at) - at));
      at = static_cast<std::size_t>(start.data() - line.data());
    }
    std::size_t close = at;
    if (at < line.size() && line[at] == '"') close = closing_quote(line, at);
    if (close == std::string_view::npos) return false;
    const std::size_t end = std::min(line.find(separator, close), line.size());
    const std::string_view field = line.substr(at, end - at);
    fields.push_back(keep ? field : unwrap(field));
    at = end + 1;
  }
  return true;
}

inline std::optional<std::uint64_t> whole_number(std::string_view text, int base = 10) {
  std::uint64_t value = 0;
  const char* const begin = text.data();
  const char* const end = begin + text.size();
  const auto result = std::from_chars(begin, end, value, base);
  if (result.ec != std::errc{} || result.ptr != end) return std::nullopt;
  return value;
}

/// A pointer or a stream. Only equality matters, so digits without `0x` are hexadecimal too.
[[gnu::flatten]] inline std::uint64_t parse_address(std::string_view text, const char* column) {
  const bool prefixed = is_word(text.substr(0, 2), "0x");
  if (const auto value = whole_number(text.substr(prefixed ? 2 : 0), 16)) return *value;
  if (is_word(text, "(nil)")) return 0;
  throw bad_input(std::string{column} + " is " + cite(text) + ": expected an address such as 0x7f3a00000000");
}

/// Reads "1,234,567" with any one mark between the groups.
inline std::optional<std::uint64_t> grouped_number(std::string_view text) {
  for (const std::string_view mark : {",", ".", " ", "'", "_", "\xC2\xA0", "\xE2\x80\xAF", "\xE2\x80\x99"}) {
    const std::size_t first = text.find(mark);
    if (first == 0 || first > 3 || text.front() == '0') continue;
    std::string digits{text.substr(0, first)};
    std::string_view rest = text.substr(first);
    for (; starts_with(rest, mark) && rest.size() >= mark.size() + 3; rest.remove_prefix(mark.size() + 3)) {
      digits += rest.substr(mark.size(), 3);
    }
    if (rest.empty()) return whole_number(digits);
  }
  return std::nullopt;
}

[[gnu::flatten]] inline std::uint64_t parse_size(std::string_view text) {
  if (const auto plain = whole_number(text)) return *plain;
  const auto read = [](std::string_view digits) {
    const auto plain = whole_number(digits);
    return plain ? plain : grouped_number(digits);
  };
  const auto grouped = grouped_number(text);
  std::optional<std::uint64_t> decimal;  // "4096.00"
  const std::size_t point = text.find_last_not_of('0');
  if (point != std::string_view::npos && point + 1 < text.size() &&
      (text[point] == '.' || text[point] == ',') && text.find(text[point]) == point) {
    decimal = read(text.substr(0, point));
  }
  if (grouped && decimal) {
    throw bad_input("Size is " + cite(text) + ", which could mean " + std::to_string(*decimal) + " or " +
                    std::to_string(*grouped) + " bytes: write it with digits only");
  }
  if (grouped) return *grouped;
  if (decimal) return *decimal;
  const bool rounded = text.find("E+") != std::string_view::npos || text.find("e+") != std::string_view::npos;
  throw bad_input("Size is " + cite(text) +
                  (rounded ? ", which may have been rounded: save the column with all its digits"
                           : ": expected a whole number of bytes"));
}

/// Microseconds in "HH:MM:SS.ffffff".
[[gnu::flatten]] inline std::optional<std::int64_t> parse_time(std::string_view text) {
  std::int64_t seconds = 0;
  std::size_t at = 0;
  for (int part = 0; part < 3; ++part) {
    if (part > 0) {
      if (at == text.size() || text[at] != ':') return std::nullopt;
      ++at;
    }
    const std::size_t start = at;
    std::int64_t value = 0;
    while (at < text.size() && at < start + 4 && is_digit(text[at])) value = value * 10 + (text[at++] - '0');
    if (at == start) return std::nullopt;
    seconds = seconds * 60 + value;
  }
  std::int64_t time = seconds * microseconds_per_second;
  if (at == text.size()) return time;
  if (text[at] != '.' && text[at] != ',') return std::nullopt;
  std::int64_t weight = microseconds_per_second;
  for (const char c : text.substr(at + 1)) {
    if (!is_digit(c)) return std::nullopt;
    weight /= 10;
    time += weight * (c - '0');
  }
  return time;
}

}  // namespace cupool::replay
