// What handles and the engine ask of scopes.

#include <cupool/detail/adapters/scope_ref.hpp>

#include "scope_table.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

void note_tagged_free(block_tag tag, std::size_t bytes) noexcept {
  scope& owner = scope_table::find(tag);
  if (owner.remove(bytes)) scope_table::close(owner);
}

std::string_view label_of(block_tag tag) noexcept {
  return tag != block_tag::none ? scope_table::find(tag).label() : std::string_view{};
}

scope_ref::scope_ref(scope_ref&& parent, std::string_view name, std::size_t limit)
    : tag_{scope_table::open(parent ? &scope_table::find(parent.tag_) : nullptr, name, limit).tag()} {
  parent.forget();
}

void scope_ref::add_handle() const noexcept { scope_table::find(tag_).add_handle(); }

void scope_ref::drop_handle() const noexcept {
  if (!driver_usable()) return;  // In a forked child, a thread that is gone may have the lock.
  scope& held = scope_table::find(tag_);
  if (held.drop_handle()) scope_table::close(held);
}

scope_ref::figures scope_ref::read() const noexcept {
  const scope& held = scope_table::find(tag_);
  const std::size_t live = held.live();
  return {held.name(), live, std::max(live, held.peak()), held.limit()};
}

void scope_ref::set_limit(std::size_t bytes) const noexcept {
  if (*this) scope_table::find(tag_).set_limit(bytes);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
