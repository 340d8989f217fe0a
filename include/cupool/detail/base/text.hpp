// What messages are made of.
#pragma once

#include <array>
#include <cstdint>
#include <cstdio>
#include <cupool/detail/base/abi.hpp>
#include <stdexcept>
#include <string>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Such as "512 B" or "4.0 KiB". A figure below 100 gets `decimals`, and a larger one gets one.
inline std::array<char, 16> size_text(std::uint64_t bytes, int decimals = 1) noexcept {
  std::array<char, 16> text{};
  if (bytes < 1024) {
    std::snprintf(text.data(), text.size(), "%u B", static_cast<unsigned>(bytes));
    return text;
  }
  auto value = static_cast<double>(bytes) / 1024;
  const char* prefix = "KMGTPE";
  for (; value >= 1024; ++prefix) value /= 1024;
  std::snprintf(text.data(), text.size(), "%.*f %ciB", value < 100 ? decimals : 1, value, *prefix);
  return text;
}

inline std::string readable_size(std::uint64_t bytes, int decimals = 1) {
  return size_text(bytes, decimals).data();
}

inline std::string readable_address(const void* address) {
  std::array<char, 24> text{};
  std::snprintf(text.data(), text.size(), "0x%zx", reinterpret_cast<std::size_t>(address));
  return text.data();
}

/// For the caller's own mistakes. `action` completes "cannot ...".
[[noreturn]] inline void refuse(const std::string& action, const std::string& reason) {
  throw std::invalid_argument{"cupool: cannot " + action + ": " + reason};
}

[[noreturn]] inline void refuse_outside_block(const void* pointer, std::size_t bytes) {
  throw std::invalid_argument{"cupool: " + (bytes > 1 ? std::to_string(bytes) + " bytes at " : "") +
                              readable_address(pointer) + " is not inside a live block of this pool"};
}

}  // namespace detail
CUPOOL_END_NAMESPACE
