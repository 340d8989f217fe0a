// Attributes and hints that g++, clang++ and nvcc share.
#pragma once

/// One for each shared library, whatever its default visibility.
#define CUPOOL_HIDDEN __attribute__((visibility("hidden")))

#define CUPOOL_INLINE inline __attribute__((always_inline))
#define CUPOOL_NOINLINE __attribute__((noinline))
#define CUPOOL_LIKELY(condition) __builtin_expect(static_cast<bool>(condition), 1)
#define CUPOOL_UNLIKELY(condition) __builtin_expect(static_cast<bool>(condition), 0)

/// For an exception. libc++ matches types by address, so each library's copy must be merged with the others.
#define CUPOOL_VISIBLE __attribute__((visibility("default")))

/// Marks a function that the headers call and the library defines.
#ifdef CUPOOL_DETAIL_BUILDING_SHARED
#define CUPOOL_API CUPOOL_VISIBLE
#else
#define CUPOOL_API
#endif

/// CUPOOL_API, for a method by which a hit leaves its inline code.
#define CUPOOL_SLOW_PATH CUPOOL_API CUPOOL_NOINLINE

/// For a handle's copy or destructor. Thrust and cuCollections call those in `__host__ __device__` functions,
/// though only ever on the host.
#ifdef __NVCC__
#define CUPOOL_DETAIL_ANY_CALLER _Pragma("nv_exec_check_disable") __host__ __device__
#else
#define CUPOOL_DETAIL_ANY_CALLER
#endif
