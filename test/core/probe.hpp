// A look behind the cache's facade, for the tests of its own bookkeeping.
#pragma once

#include <core/subject.hpp>
#include <src/engine/engine.hpp>
#include <src/pool/pool_state.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

struct cache_probe {
  static cache_core& state_of(const test::subject& pool) {
    return *detail::state_of(pool.pool()).cache.state_;
  }
};

}  // namespace detail
CUPOOL_END_NAMESPACE

namespace cupool::test {

/// Calls `look` with the pool's cache, under its mutex.
template <class Look>
auto inside(const subject& pool, Look look) {
  detail::cache_core& cache = detail::cache_probe::state_of(pool);
  const detail::pool_guard guard{cache};
  return look(cache);
}

}  // namespace cupool::test
