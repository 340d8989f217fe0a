// A name, a limit and figures of its own for one query or tenant, inside a pool.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cupool/resources.hpp>
#include <string_view>
#include <type_traits>

CUPOOL_BEGIN_NAMESPACE

/// A `Resource` whose blocks count in a scope, and in each scope around that, until they are freed through
/// any resource. Copies refer to the same scope, also if they are of the type `Resource`. Thread-safe.
template <class Resource = device_memory_resource>
class scoped_resource : public Resource {
 public:
  /// `upstream` is a pool, a resource or another scope. `SIZE_MAX` is no limit. Names need not differ,
  /// and an empty one becomes `unnamed`. A request that waits for the pool already takes its room here.
  scoped_resource(const std::common_type_t<Resource>& upstream, std::string_view name,
                  std::size_t limit = SIZE_MAX)
      : Resource{upstream} {
    this->enter_scope(name, limit);
  }

  /// Valid while the scope has a copy.
  [[nodiscard]] std::string_view name() const noexcept { return this->read_scope().name; }

  // With the scopes inside it. Each block counts as a multiple of 256 bytes.
  [[nodiscard]] std::size_t live_bytes() const noexcept { return this->read_scope().live; }
  [[nodiscard]] std::size_t peak_live_bytes() const noexcept { return this->read_scope().peak; }

  [[nodiscard]] std::size_t limit() const noexcept { return this->read_scope().limit; }
  /// Below the live bytes, it refuses every request until enough have been freed.
  void set_limit(std::size_t bytes) const noexcept { scope_of(*this).set_limit(bytes); }
};

scoped_resource(const device_memory_resource&, std::string_view, std::size_t = 0)
    -> scoped_resource<device_memory_resource>;
scoped_resource(const pinned_memory_resource&, std::string_view, std::size_t = 0)
    -> scoped_resource<pinned_memory_resource>;
scoped_resource(const managed_memory_resource&, std::string_view, std::size_t = 0)
    -> scoped_resource<managed_memory_resource>;

static_assert(detail::is_resource_with<scoped_resource<>, cuda::mr::device_accessible>);

CUPOOL_END_NAMESPACE
