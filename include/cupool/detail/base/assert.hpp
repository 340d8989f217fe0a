// CUPOOL_ASSERT checks one of cupool's own rules, never a user's argument. It is off unless CUPOOL_ASSERTIONS
// is defined. It changes no layout, so the files of one program need not agree.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <cupool/detail/base/abi.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

[[noreturn]] inline void assertion_failed(const char* condition, const char* file, int line) noexcept {
  std::fprintf(stderr, "cupool: assertion failed at %s:%d: %s\n", file, line, condition);
  std::abort();
}

}  // namespace detail
CUPOOL_END_NAMESPACE

#ifdef CUPOOL_ASSERTIONS
#define CUPOOL_ASSERT(condition) \
  ((condition) ? void() : ::cupool::detail::assertion_failed(#condition, __FILE__, __LINE__))
#else
#define CUPOOL_ASSERT(condition) static_cast<void>(false && (condition))
#endif
