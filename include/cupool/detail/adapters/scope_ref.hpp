// What keeps a scope alive.
#pragma once

#include <cstdint>
#include <cupool/detail/base/block_tag.hpp>
#include <string_view>
#include <utility>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Empty for no scope. It has four bytes, so that a resource still fits inside CCCL's `any_resource`.
class scope_ref {
 public:
  struct figures {
    std::string_view name;
    std::size_t live = 0, peak = 0, limit = SIZE_MAX;
  };

  scope_ref() noexcept = default;
  /// A new scope, which takes over `parent` unless this throws. That may be empty.
  CUPOOL_API scope_ref(scope_ref&& parent, std::string_view name, std::size_t limit);

  CUPOOL_DETAIL_ANY_CALLER CUPOOL_INLINE scope_ref(const scope_ref& other) noexcept : tag_{other.tag_} {
    if (*this) add_handle();
  }
  scope_ref(scope_ref&& other) noexcept : tag_{std::exchange(other.tag_, block_tag::none)} {}
  CUPOOL_DETAIL_ANY_CALLER scope_ref& operator=(scope_ref other) noexcept {
    std::swap(tag_, other.tag_);
    return *this;
  }
  CUPOOL_DETAIL_ANY_CALLER CUPOOL_INLINE ~scope_ref() {
    if (*this) drop_handle();
  }

  /// Lets go without a count, as one of an unlike build must: its tags mean nothing here.
  void forget() noexcept { tag_ = block_tag::none; }

  explicit operator bool() const noexcept { return tag_ != block_tag::none; }
  [[nodiscard]] block_tag tag() const noexcept { return tag_; }

  /// It is not empty.
  [[nodiscard]] CUPOOL_API figures read() const noexcept;
  CUPOOL_API void set_limit(std::size_t bytes) const noexcept;

 private:
  CUPOOL_API void add_handle() const noexcept;
  CUPOOL_API void drop_handle() const noexcept;

  block_tag tag_ = block_tag::none;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
