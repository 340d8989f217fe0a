// std::function alone. The rest of <functional> would take a tenth of the time that a file needs to build
// with the compiled library.
#pragma once

#include <cstddef>  // For the standard library's configuration.

#if defined(CUPOOL_COMPILED) && defined(__GLIBCXX__) && __has_include(<bits/std_function.h>)
#include <bits/std_function.h>
#else
#include <functional>
#endif
