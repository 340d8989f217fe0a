// Contexts that only the driver's own interface can make. The tests do not link the driver, so that they can
// start without one.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

/// Calls a driver function by its exact symbol, and throws if that fails.
#define CALL_DRIVER(symbol, ...) cupool::test::call_driver<decltype(&(symbol))>(#symbol, __VA_ARGS__)

namespace cupool::test {

template <class Function, class... Args>
void call_driver(const char* symbol, Args... args) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (const CUresult result = reinterpret_cast<Function>(dlsym(library, symbol))(args...)) {
    throw std::runtime_error{std::string{symbol} + " failed with " + std::to_string(result)};
  }
}

/// On device 0, and not current.
struct made_context {
  CUcontext handle = nullptr;
  CUgreenCtx green = nullptr;

  static made_context regular() {
    made_context made;
    CALL_DRIVER(cuCtxCreate_v4, &made.handle, nullptr, 0U, 0);
    CALL_DRIVER(cuCtxPopCurrent_v2, &made.handle);
    return made;
  }

  static made_context green_part() {
    CUdevResource all{}, part{};
    CUdevResourceDesc description = nullptr;
    unsigned groups = 1;
    made_context made;
    CALL_DRIVER(cuDeviceGetDevResource, 0, &all, CU_DEV_RESOURCE_TYPE_SM);
    CALL_DRIVER(cuDevSmResourceSplitByCount, &part, &groups, &all, nullptr, 0U, 16U);
    CALL_DRIVER(cuDevResourceGenerateDesc, &description, &part, 1U);
    CALL_DRIVER(cuGreenCtxCreate, &made.green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM);
    CALL_DRIVER(cuCtxFromGreenCtx, &made.handle, made.green);
    return made;
  }

  void destroy() const {
    green != nullptr ? CALL_DRIVER(cuGreenCtxDestroy, green) : CALL_DRIVER(cuCtxDestroy_v2, handle);
  }
};

}  // namespace cupool::test
