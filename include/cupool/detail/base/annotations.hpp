// Clang's thread-safety attributes, which ci/lint checks. docs/architecture.md has the order of the locks.
#pragma once

#include <cupool/detail/base/abi.hpp>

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

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Stands for the mutex of whichever pool a thread is working on. It never holds two.
struct CUPOOL_LOCKABLE pool_mutex_role {};
inline pool_mutex_role the_pool_mutex;

/// On a function or a lambda: the caller holds the pool's mutex.
#define CUPOOL_LOCKED CUPOOL_REQUIRES(::cupool::detail::the_pool_mutex)
/// On a function that can block, or that takes the pool's mutex: the caller does not hold it.
#define CUPOOL_UNLOCKED CUPOOL_EXCLUDES(::cupool::detail::the_pool_mutex)
/// On a field.
#define CUPOOL_POOL_GUARDED CUPOOL_GUARDED_BY(::cupool::detail::the_pool_mutex)

}  // namespace detail
CUPOOL_END_NAMESPACE
