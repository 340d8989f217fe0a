// How a scope is named in snapshots, messages and traces: by its ancestors' names and its own, between
// slashes.
#pragma once

#include <cupool/detail/base/abi.hpp>
#include <string>
#include <string_view>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// A name can be a whole query.
inline constexpr std::size_t longest_name_in_label = 200;

/// The label stays one line, whose only bare slashes are those between names. A spreadsheet may split a line
/// at a semicolon, even between quotes.
inline void append_to_label(std::string& label, std::string_view name) {
  std::size_t kept = std::min(name.size(), longest_name_in_label);
  const auto continues_character = [&](std::size_t at) {
    return (static_cast<unsigned char>(name[at]) & 0xc0U) == 0x80;
  };
  while (kept != name.size() && kept + 3 > longest_name_in_label && continues_character(kept)) --kept;
  for (const char letter : name.substr(0, kept)) {
    const auto code = static_cast<unsigned char>(letter);
    if (code < 0x20 || code == 0x7f || letter == ';') {
      constexpr const char* digits = "0123456789abcdef";
      label += {'\\', 'x', digits[code / 16], digits[code % 16]};
      continue;
    }
    if (letter == '\\' || letter == '/') label += '\\';
    label += letter;
  }
  if (kept != name.size()) label += "...";
}

}  // namespace detail
CUPOOL_END_NAMESPACE
