// Where a pool's segments come from.
#pragma once

#include <cstdint>
#include <optional>

#include "../driver/native_pool.hpp"
#include "../driver/service_context.hpp"
#include "waiting.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class page_map;
class plain_memory;

/// Thread-safe. Every call can block, so none is made under the pool's mutex. All but `release` and `usage`
/// need a `driver_scope`, and throw if the driver fails.
class memory_source {
 public:
  struct reservation {
    std::size_t bytes;
    std::size_t peak_bytes;
  };

  explicit memory_source(int device) noexcept : service{device} {}
  virtual ~memory_source() = default;

  /// Memory for work that is queued on `stream` afterwards, or with no stream for any work at once. Zero if
  /// there is no room. It starts at a multiple of 256.
  virtual std::uintptr_t acquire(std::size_t bytes, CUstream stream) CUPOOL_UNLOCKED = 0;

  /// Takes back one result of `acquire`, after the work now queued on `stream`. With no stream, all uses have
  /// ended. False if it could not: the memory is then still the caller's.
  virtual bool release(std::uintptr_t base, CUstream stream) noexcept CUPOOL_UNLOCKED = 0;

  /// Gets `bytes` ready for later calls of `acquire` on any stream. False if there is no room.
  virtual bool reserve(std::size_t bytes) CUPOOL_UNLOCKED = 0;

  /// Waits until all that was released with no stream can be acquired again.
  virtual void await_releases() CUPOOL_UNLOCKED = 0;

  /// Gives the machine what has been released, until at most `keep` bytes are reserved.
  virtual void trim_to(std::size_t keep) CUPOOL_UNLOCKED = 0;

  /// What it holds of the machine's memory. Empty if the driver does not say.
  virtual std::optional<reservation> usage() noexcept CUPOOL_UNLOCKED = 0;

  /// Whether code besides cupool allocates from it, whose frees no fence shows.
  [[nodiscard]] virtual bool has_other_users() const noexcept = 0;

  /// Null unless the pool is on pages. The cache then maps most segments there, and acquires only the rest.
  [[nodiscard]] virtual page_map* pages() noexcept { return nullptr; }
  /// Null unless the pool caches plain allocations. The cache then takes all segments from there.
  [[nodiscard]] virtual plain_memory* plain() noexcept { return nullptr; }
  /// Where graph groups map their memory. Null if they cannot.
  [[nodiscard]] virtual page_map* scratch() noexcept { return nullptr; }
  /// Lets forked children use the pinned memory that it gets from now on, if it can.
  virtual void share_with_children() noexcept {}
  /// Pages have been created.
  virtual void note_growth() noexcept CUPOOL_UNLOCKED {}

  /// If not, `release` must not be given a stream.
  [[nodiscard]] virtual bool releases_in_order() const noexcept { return true; }
  /// The context that its memory ends with, as at a device reset. Empty if it outlasts them all.
  [[nodiscard]] virtual std::optional<context_ref> owning_context() const noexcept { return std::nullopt; }

  // What the pool's handle shows.
  [[nodiscard]] virtual backing kind() const noexcept { return backing::driver_pool; }
  /// Whether hardware decompression can use it. Empty if someone else has created it.
  [[nodiscard]] virtual std::optional<bool> decompresses() const noexcept { return std::nullopt; }
  [[nodiscard]] virtual CUmemoryPool handle() const noexcept = 0;
  [[nodiscard]] virtual location place() const noexcept = 0;
  virtual std::size_t attribute(CUmemPool_attribute which) CUPOOL_UNLOCKED = 0;
  virtual void set_attribute(CUmemPool_attribute which, std::size_t value) CUPOOL_UNLOCKED = 0;
  virtual bool is_accessible_from(int device) CUPOOL_UNLOCKED = 0;
  virtual void set_access_from(int device, permission wanted) CUPOOL_UNLOCKED = 0;

  // The end of a pool, which can take several tries. Each makes these calls in this order, on one thread at a
  // time.

  /// Nothing more will be acquired, so nothing that is released need be kept.
  virtual void begin_to_end() CUPOOL_UNLOCKED = 0;
  /// Makes later releases with no stream wait for `event`, without making the caller wait. False if it
  /// cannot.
  virtual bool delay_releases_until(CUevent event) noexcept CUPOOL_UNLOCKED = 0;
  /// Whether it can be destroyed. `for_users` says whether it may wait for the user's work.
  virtual bool has_ended(waiting for_users) CUPOOL_UNLOCKED = 0;
  /// Comes last, and only if everything that was acquired has been released.
  virtual void end_unused() CUPOOL_UNLOCKED = 0;

  service_context service;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
