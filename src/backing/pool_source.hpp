// What a pool's handle shows of its backing. The engine sees none of it.
#pragma once

#include <cupool/properties.hpp>
#include <optional>

#include "../driver/native_pool.hpp"
#include "memory_source.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class pool_source : public memory_source {
 public:
  using memory_source::memory_source;

  [[nodiscard]] virtual backing kind() const noexcept { return backing::driver_pool; }
  [[nodiscard]] virtual CUmemoryPool handle() const noexcept = 0;
  [[nodiscard]] virtual location place() const noexcept = 0;

  /// Whether hardware decompression can use it. Empty if someone else has created it.
  [[nodiscard]] virtual std::optional<bool> decompresses() const noexcept { return std::nullopt; }

  /// The context that its memory ends with, as at a device reset. Empty if it outlasts them all.
  [[nodiscard]] virtual std::optional<context_ref> owning_context() const noexcept { return std::nullopt; }

  /// Lets forked children use the pinned memory that it gets from now on, if it can.
  virtual void share_with_children() noexcept {}

  /// Lets it have as much as a new `max_pool_size` allows. One call at a time. Needs a `driver_scope`.
  virtual void set_limit(std::size_t /*bytes*/) CUPOOL_UNLOCKED {}

  virtual std::size_t attribute(CUmemPool_attribute which) CUPOOL_UNLOCKED = 0;
  virtual void set_attribute(CUmemPool_attribute which, std::size_t value) CUPOOL_UNLOCKED = 0;

  virtual void set_access_from(int device, permission wanted) CUPOOL_UNLOCKED = 0;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
