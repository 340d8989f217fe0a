// Environment variables: those that lengthen or repeat a test, and those that a test sets.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <optional>
#include <string>

namespace cupool::test {

inline std::uint64_t setting(const char* name, std::uint64_t otherwise) {
  const char* const text = std::getenv(name);
  return text != nullptr ? std::stoull(text) : otherwise;
}

class scoped_setting {
 public:
  scoped_setting(const char* name, const char* value) : name_{name} {
    if (const char* const before = std::getenv(name)) before_ = before;
    setenv(name, value, 1);
  }
  scoped_setting(const scoped_setting&) = delete;
  scoped_setting& operator=(const scoped_setting&) = delete;
  ~scoped_setting() { before_ ? setenv(name_, before_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> before_;
};

}  // namespace cupool::test
