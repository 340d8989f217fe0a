// Attributes and hints that g++, clang++ and nvcc share.
#pragma once

/// Marks an inline variable, or an inline function with statics, that must be one per process even among
/// shared libraries built with hidden visibility. The tag keeps releases apart: change it with any shared
/// layout.
#define CUPOOL_PROCESS_WIDE __attribute__((visibility("default"), abi_tag("cupool_1_0")))

#define CUPOOL_INLINE inline __attribute__((always_inline))
#define CUPOOL_NOINLINE __attribute__((noinline))
#define CUPOOL_LIKELY(condition) __builtin_expect(static_cast<bool>(condition), 1)
#define CUPOOL_UNLIKELY(condition) __builtin_expect(static_cast<bool>(condition), 0)
