// This program holds no cupool of its own, so that the libraries can meet only in each other.

#include <vector>

#include "load.hpp"
#include "support/require_gpu.hpp"

TEST_CASE("two libraries loaded with RTLD_LOCAL share the default pool") {
  cupool::test::require_gpu();
  CHECK(share_a_pool(load("hidden_library"), load("sealed_library")));
}

TEST_CASE("libraries of unlike builds keep apart, though they export everything") {
  cupool::test::require_gpu();
  std::vector<const library*> all;
  for (const char* name : {"open_library", "old_abi_library"}) all.push_back(&load(name, RTLD_GLOBAL));
  for (const library* first : all) {
    for (const library* second : all) CHECK(share_a_pool(*first, *second) == (first == second));
  }
}
