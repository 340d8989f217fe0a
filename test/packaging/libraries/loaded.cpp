// This program holds no cupool of its own, so that the libraries can meet only in each other.

#include <dlfcn.h>

#include <string>

#include "library.hpp"
#include "support/require_gpu.hpp"

namespace {

const library& load(const std::string& name) {
  void* const handle = dlopen(("lib" + name + ".so").c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) FAIL(dlerror());
  return *reinterpret_cast<const library* (*)()>(dlsym(handle, name.c_str()))();
}

TEST_CASE("two libraries loaded with RTLD_LOCAL share the default pool") {
#ifdef __clang__
  SKIP("only g++ makes symbols unique across such libraries");
#endif
  cupool::test::require_gpu();
  CHECK(share_a_pool(load("first_library"), load("second_library")));
}

}  // namespace
