#include <catch2/catch_test_macros.hpp>
#include <simulator/machine.hpp>

#include "library.hpp"

extern "C" const library* first_library();
extern "C" const library* second_library();

TEST_CASE("two linked libraries with hidden visibility share the default pool") {
  const cupool::simulator::machine machine;
  CHECK(share_a_pool(*first_library(), *second_library()));
}
