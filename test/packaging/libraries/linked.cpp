#include <catch2/catch_test_macros.hpp>
#include <simulator/machine.hpp>

#include "library.hpp"

extern "C" const library* hidden_library();
extern "C" const library* sealed_library();
extern "C" const library* client_library();

TEST_CASE("two linked libraries with hidden visibility share the default pool") {
  const cupool::simulator::machine machine;
  CHECK(share_a_pool(*hidden_library(), *sealed_library()));
}

TEST_CASE("a user of the shared library shares the default pool") {
  const cupool::simulator::machine machine;

  CHECK(share_a_pool(*client_library(), *hidden_library()));
  CHECK(share_a_pool(*sealed_library(), *client_library()));
}
