// For the tests that need what only the simulated driver has.
#pragma once

#include <core/fixture.hpp>
#include <simulator/machine.hpp>

namespace cupool::test {

/// A simulated machine that fails the test case on any violation or leak.
struct checked_machine : simulator::machine {
  using machine::machine;

  ~checked_machine() {
    if (std::uncaught_exceptions() != 0) return;
    end_pools();
    for (const std::string& violation : take_violations()) FAIL_CHECK(violation);
    const simulator::census left = count();
    CHECK(left.events + left.pools + left.allocations + left.user_objects == 0);
    CHECK(left.ranges + left.pages + left.mappings == 0);
  }
};

inline simulator::machine_description with_gpus(std::size_t count) {
  simulator::machine_description description;
  description.gpus.resize(count);
  return description;
}

}  // namespace cupool::test
