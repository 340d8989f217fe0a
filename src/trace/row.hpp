// One line of a trace, formatted with no lock or locale.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cupool/detail/base/abi.hpp>
#include <string>
#include <string_view>

CUPOOL_BEGIN_NAMESPACE
namespace detail::trace {

/// The Stream of a synchronous call. Zero would not do: RMM's logs use it for the default stream.
inline constexpr std::uint64_t no_stream = ~std::uint64_t{0};

class row {
 public:
  row(std::uint64_t thread, std::uint64_t local_microseconds, std::string_view action, std::uint64_t pointer,
      std::uint64_t bytes, std::uint64_t stream) noexcept {
    const std::uint64_t seconds = local_microseconds / 1'000'000;
    prepend(",\n");
    prepend<16>(",0x", stream);
    prepend<10>(",", bytes);
    prepend<16>(",0x", pointer);
    prepend(action);
    prepend(",");
    prepend<10>(".", local_microseconds % 1'000'000, 6);
    prepend<10>(":", seconds % 60, 2);
    prepend<10>(":", seconds / 60 % 60, 2);
    prepend<10>(",", seconds / 3600 % 24, 2);
    prepend<10>("", thread);
  }

  [[nodiscard]] std::string_view text() const noexcept { return {&buffer_[start_], buffer_.size() - start_}; }

  /// The same for a call in a scope. The first slash keeps a spreadsheet from seeing a formula or a number.
  [[nodiscard]] std::string text_with(std::string_view label) const {
    std::string line{text().substr(0, text().size() - 1)};
    line += "\"/";
    for (const char letter : label) line.append(letter == '"' ? 2 : 1, letter);
    return line += "\"\n";
  }

 private:
  void prepend(std::string_view text) noexcept {
    start_ -= text.size();
    text.copy(&buffer_[start_], text.size());
  }

  template <unsigned Base>
  void prepend(std::string_view prefix, std::uint64_t value, int least_digits = 1) noexcept {
    for (; value != 0 || least_digits > 0; value /= Base, --least_digits) {
      buffer_[--start_] = "0123456789abcdef"[value % Base];
    }
    prepend(prefix);
  }

  std::array<char, 128> buffer_{};  // The longest row takes 114.
  std::size_t start_ = buffer_.size();
};

}  // namespace detail::trace
CUPOOL_END_NAMESPACE
