// Reading a size that a person has written.
#pragma once

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdint>
#include <cupool/detail/base/abi.hpp>
#include <locale>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline constexpr const char* size_examples = "1048576, 512MiB or 1.5GiB";

struct quantity {
  double value = 0;
  std::string unit;
};

/// Empty unless it is a number and one word.
inline std::optional<quantity> parse_quantity(std::string_view text) {
  std::istringstream in{std::string{text}};
  in.imbue(std::locale::classic());
  quantity read;
  std::string rest;
  if (!(in >> read.value >> read.unit) || in >> rest) return std::nullopt;
  return read;
}

/// A number above 0 and up to 100, and a percent sign. Empty for anything else.
inline std::optional<double> parse_percentage(std::string_view text) {
  const std::optional<quantity> read = parse_quantity(text);
  if (!read || read->unit != "%" || read->value <= 0 || read->value > 100) return std::nullopt;
  return read->value;
}

/// Whole bytes, or a number and a unit in either case. K or KiB, up to T or TiB, are powers of 1024, and KB
/// to TB of 1000. Empty for anything else.
inline std::optional<std::uint64_t> parse_size(std::string_view text) {
  std::uint64_t whole = 0;
  const char *const begin = text.data(), *const end = begin + text.size();
  if (const auto [stop, error] = std::from_chars(begin, end, whole); stop == end && error == std::errc{})
    return whole;

  std::optional<quantity> read = parse_quantity(text);
  if (!read) return std::nullopt;
  auto& [value, unit] = *read;
  std::transform(unit.begin(), unit.end(), unit.begin(), [](unsigned char c) { return std::tolower(c); });
  double bytes = unit == "b" ? value : -1, binary = 1, decimal = 1;
  for (const std::string letter : {"k", "m", "g", "t"}) {
    binary *= 1024;
    decimal *= 1000;
    if (unit == letter || unit == letter + "ib") bytes = value * binary;
    if (unit == letter + "b") bytes = value * decimal;
  }
  if (bytes != 0 && (bytes < 1 || bytes >= 0x1p64)) return std::nullopt;
  return static_cast<std::uint64_t>(bytes);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
