// What the tests of checks share.
#pragma once

#include <core/fixture.hpp>
#include <core/recorded_faults.hpp>

namespace cupool::test {

inline constexpr std::uint8_t poison = 0xff;

inline memory_pool_properties with_checks(memory_pool_properties properties = {}) {
  properties.checks = true;
  return properties;
}

inline void* byte_at(void* block, std::ptrdiff_t offset) { return static_cast<char*>(block) + offset; }

/// Fails the test case on any report that it has not taken.
struct expected_faults : recorded_faults {
  ~expected_faults() {
    if (std::uncaught_exceptions() == 0) CHECK(take_reports() == nothing);
  }

  static memory_fault only() {
    const std::vector<memory_fault> all = take();
    REQUIRE(all.size() == 1);
    return all.front();
  }

  static memory_fault found_by_check(const subject& pool) {
    CHECK_FALSE(pool.pool().check());
    return only();
  }
};

inline bool has_frame(const std::vector<std::string>& stack, const std::string& name) {
  return std::any_of(stack.begin(), stack.end(),
                     [&](auto& frame) { return frame.find(name) != std::string::npos; });
}

}  // namespace cupool::test
