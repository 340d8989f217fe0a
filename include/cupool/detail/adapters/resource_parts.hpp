// What a resource holds, and how that is copied.
#pragma once

#include <cupool/detail/adapters/scope_ref.hpp>
#include <cupool/detail/hit/null_stream.hpp>
#include <cupool/detail/hit/pool_ref.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// It has no moves, so that no resource is ever empty.
template <class Pool>
struct resource_parts {
  Pool pool;
  null_stream null_meaning;
  scope_ref scope;

  resource_parts(const Pool& from, null_stream meaning, scope_ref in) noexcept
      : pool{from}, null_meaning{meaning}, scope{std::move(in)} {}
  resource_parts(pool_ref&& from, null_stream meaning) noexcept
      : pool{std::move(from)}, null_meaning{meaning} {}

  CUPOOL_DETAIL_ANY_CALLER CUPOOL_INLINE resource_parts(const resource_parts& other) noexcept
      : pool{other.pool}, null_meaning{other.null_meaning}, scope{other.own_scope()} {}

  CUPOOL_DETAIL_ANY_CALLER resource_parts& operator=(const resource_parts& other) noexcept {
    if (this == &other) return *this;
    forget_unlike_scope();
    pool = other.pool;
    null_meaning = other.null_meaning;
    scope = other.own_scope();
    return *this;
  }

  CUPOOL_DETAIL_ANY_CALLER CUPOOL_INLINE ~resource_parts() { forget_unlike_scope(); }

  /// False for a resource of an unlike build.
  [[nodiscard]] CUPOOL_INLINE bool has_own_scope() const noexcept { return scope && ref_of(pool).is_ours(); }
  [[nodiscard]] CUPOOL_INLINE scope_ref own_scope() const noexcept {
    return has_own_scope() ? scope : scope_ref{};
  }

 private:
  CUPOOL_INLINE void forget_unlike_scope() noexcept {
    if (!has_own_scope()) scope.forget();
  }
};

}  // namespace detail
CUPOOL_END_NAMESPACE
