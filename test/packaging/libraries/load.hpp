#pragma once

#include <dlfcn.h>

#include <catch2/catch_test_macros.hpp>
#include <string>

#include "library.hpp"

inline const library& load(const std::string& name, int scope = RTLD_LOCAL) {
  void* const handle = dlopen(("lib" + name + ".so").c_str(), RTLD_NOW | scope);
  if (handle == nullptr) FAIL(dlerror());
  return *reinterpret_cast<const library* (*)()>(dlsym(handle, name.c_str()))();
}
