// Where a pool's memory comes from: all that the engine knows of a backing.
#pragma once

#include <cstdint>
#include <cupool/detail/base/extent.hpp>
#include <optional>
#include <vector>

#include "../driver/service_context.hpp"
#include "waiting.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class page_map;

/// Makes one allocation of the memory of several, without waiting for the device. Thread-safe.
struct allocation_joiner {
  /// It can become true later, and then stays so.
  [[nodiscard]] virtual bool can_join() const noexcept = 0;

  /// Gives an allocation of `bytes`, at least those of `parts`, which no work uses any more. They then count
  /// as released. Zero if it cannot. Then, and if it throws, they stay as they were.
  virtual std::uintptr_t join(const std::vector<extent>& parts, std::size_t bytes) CUPOOL_UNLOCKED = 0;

 protected:
  ~allocation_joiner() = default;
};

/// Thread-safe. Every call can block, so none is made under the pool's mutex. All but `release` and `usage`
/// need a `driver_scope`, and throw if the driver fails.
class memory_source {
 public:
  struct reservation {
    std::size_t bytes;
    std::size_t peak_bytes;
  };

  /// Fixed once the source is made.
  struct abilities {
    /// It takes memory back in a stream's order, and hands it on as the program's events allow.
    bool releases_in_order = true;
    /// Code besides cupool allocates from it, whose frees no fence shows.
    bool has_other_users = false;
    /// No larger request could ever be served.
    std::size_t most_bytes = SIZE_MAX;
    /// If there is one, the pool's memory is mapped there, and only what exceeds the threshold is acquired.
    page_map* remapper = nullptr;
    /// Where graph groups map their memory. Null if they cannot.
    page_map* scratch = nullptr;
    /// Null if its allocations can never be joined.
    allocation_joiner* joiner = nullptr;
  };

  explicit memory_source(int device) noexcept : service{device} {}
  virtual ~memory_source() = default;

  [[nodiscard]] const abilities& can() const noexcept { return abilities_; }

  /// Memory for work that is queued on `stream` afterwards, or with no stream for any work at once. Zero if
  /// there is no room. It starts at a multiple of 256.
  virtual std::uintptr_t acquire(std::size_t bytes, CUstream stream) CUPOOL_UNLOCKED = 0;

  /// Takes back one result of `acquire`, after the work now queued on `stream`. With no stream, all uses have
  /// ended, and it can also be whole pages. False if it could not: the memory is then still the caller's.
  virtual bool release(extent span, CUstream stream) noexcept CUPOOL_UNLOCKED = 0;

  /// Waits until all that was released with no stream can be acquired again. Then gives the machine what has
  /// been released, until at most `keep` bytes are reserved.
  virtual void trim_to(std::size_t keep) CUPOOL_UNLOCKED = 0;
  /// The same, as far as that cannot wait for a user's work.
  virtual void try_trim_to(std::size_t keep) CUPOOL_UNLOCKED { trim_to(keep); }
  void await_releases() CUPOOL_UNLOCKED { trim_to(SIZE_MAX); }

  virtual bool is_accessible_from(int device) CUPOOL_UNLOCKED = 0;

  /// What it holds of the machine's memory. Empty if the driver does not say.
  virtual std::optional<reservation> usage() noexcept CUPOOL_UNLOCKED = 0;

  // The end of a pool, which can take several tries. Each makes these calls in this order, on one thread at a
  // time.

  /// Nothing more will be acquired, so nothing that is released need be kept.
  virtual void begin_to_end() CUPOOL_UNLOCKED {}

  /// Makes later releases with no stream wait for `event`, without making the caller wait. False if it
  /// cannot.
  virtual bool delay_releases_until(CUevent /*event*/) noexcept CUPOOL_UNLOCKED { return false; }

  /// Whether it can be destroyed. `for_users` says whether it may wait for the user's work.
  virtual bool has_ended(waiting for_users) CUPOOL_UNLOCKED = 0;

  /// Comes last, and only if everything that was acquired has been released.
  virtual void end_unused() CUPOOL_UNLOCKED {}

  service_context service;

 protected:
  abilities abilities_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
