// Clang's thread-safety attributes, which ci/lint checks. docs/architecture.md has the order of the locks.
#pragma once

#if defined(__clang__) && !defined(__NVCC__)
#define CUPOOL_DETAIL_ANNOTATE(...) __attribute__((__VA_ARGS__))
#else
#define CUPOOL_DETAIL_ANNOTATE(...)
#endif

#define CUPOOL_LOCKABLE CUPOOL_DETAIL_ANNOTATE(capability("lock"))
#define CUPOOL_SCOPED_LOCK CUPOOL_DETAIL_ANNOTATE(scoped_lockable)
#define CUPOOL_GUARDED_BY(lock) CUPOOL_DETAIL_ANNOTATE(guarded_by(lock))
#define CUPOOL_REQUIRES(...) CUPOOL_DETAIL_ANNOTATE(requires_capability(__VA_ARGS__))
#define CUPOOL_EXCLUDES(...) CUPOOL_DETAIL_ANNOTATE(locks_excluded(__VA_ARGS__))
#define CUPOOL_ACQUIRES(...) CUPOOL_DETAIL_ANNOTATE(acquire_capability(__VA_ARGS__))
#define CUPOOL_RELEASES(...) CUPOOL_DETAIL_ANNOTATE(release_capability(__VA_ARGS__))
/// For the inside of a lock.
#define CUPOOL_UNANALYSED CUPOOL_DETAIL_ANNOTATE(no_thread_safety_analysis)
