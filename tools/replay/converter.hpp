// Converts text from one encoding to another, with iconv.
#pragma once

#include <iconv.h>

#include <cerrno>
#include <cstdint>
#include <string>
#include <string_view>
#include <system_error>

namespace cupool::replay {

class converter {
 public:
  converter(const char* from, const char* to) : handle_(::iconv_open(to, from)) {
    if (reinterpret_cast<std::intptr_t>(handle_) == -1) {
      throw std::system_error(errno, std::generic_category(), std::string{"iconv cannot read "} + from);
    }
  }
  converter(const converter&) = delete;
  converter& operator=(const converter&) = delete;
  ~converter() { ::iconv_close(handle_); }

  struct result {
    std::size_t read;
    std::size_t written;
    bool invalid;  ///< Whether it stopped at bytes that are no character, nor the start of one.
  };

  /// Converts as many whole characters as fit in `capacity` bytes.
  result convert(std::string_view text, void* out, std::size_t capacity) {
    char* in = const_cast<char*>(text.data());  // NOLINT(bugprone-suspicious-stringview-data-usage)
    char* next = static_cast<char*>(out);
    std::size_t unread = text.size();
    std::size_t room = capacity;
    const bool stopped = ::iconv(handle_, &in, &unread, &next, &room) == static_cast<std::size_t>(-1);
    return {text.size() - unread, capacity - room, stopped && errno == EILSEQ};
  }

 private:
  iconv_t handle_;
};

}  // namespace cupool::replay
