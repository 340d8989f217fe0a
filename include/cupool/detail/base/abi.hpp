// The inline namespace that keeps different layouts of cupool apart in one process. Every name is inside it.
#pragma once

#include <cstddef>  // For the standard library's configuration.

// It names the release, which must change whenever a layout does, and the standard library's settings.
// clang-format off
#define CUPOOL_DETAIL_ABI(suffix) v1_9##suffix
#if defined(_LIBCPP_VERSION)
#define CUPOOL_ABI CUPOOL_DETAIL_ABI(_libcxx)
#elif _GLIBCXX_USE_CXX11_ABI && defined(_GLIBCXX_DEBUG)
#define CUPOOL_ABI CUPOOL_DETAIL_ABI(_debug)
#elif _GLIBCXX_USE_CXX11_ABI
#define CUPOOL_ABI CUPOOL_DETAIL_ABI()
#elif defined(_GLIBCXX_DEBUG)
#define CUPOOL_ABI CUPOOL_DETAIL_ABI(_cxx98_debug)
#else
#define CUPOOL_ABI CUPOOL_DETAIL_ABI(_cxx98)
#endif

#define CUPOOL_BEGIN_NAMESPACE namespace cupool { inline namespace CUPOOL_ABI {
#define CUPOOL_END_NAMESPACE } }
// clang-format on
