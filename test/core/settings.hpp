// The environment variables that lengthen or repeat a random test.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <string>

namespace cupool::test {

inline std::uint64_t setting(const char* name, std::uint64_t otherwise) {
  const char* const text = std::getenv(name);
  return text != nullptr ? std::stoull(text) : otherwise;
}

}  // namespace cupool::test
