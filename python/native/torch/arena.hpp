// The memory of one private pool for one stream and one size of block.
#pragma once

#include "../frameworks/free_ranges.hpp"
#include "../frameworks/reports.hpp"
#include "region.hpp"

namespace cupool::python {

/// Where a block lies.
struct placement {
  extent span;
  /// For a block in a view: the arena's own addresses of the pages under it.
  std::vector<extent> pieces{};
};

/// Only its stream uses it, so a free block can be reused at once. Its addresses stay valid until
/// `release_idle`, since graphs name them. Needs the lock of `private_pools`.
class arena {
 public:
  arena(framework_pool& pool, region& within, const segment_label& label) noexcept
      : pool_{pool}, region_{within}, label_{label} {}
  virtual ~arena() = default;

  /// In what it has, at `address` unless that is zero.
  [[nodiscard]] virtual std::optional<placement> find(std::size_t size, std::uintptr_t address) const {
    const extent wanted{address != 0 ? address : free_.best_fit(size).base, size};
    return free_.contains(wanted) ? std::optional{placement{wanted}} : std::nullopt;
  }

  /// For a size that `find` cannot serve. Empty if there is no room.
  virtual std::optional<placement> grow(std::size_t size) = 0;

  [[nodiscard]] virtual bool can_occupy(const placement& place) const { return free_.contains(place.span); }
  virtual void occupy(const placement& place) { free_.remove(place.span); }
  virtual void vacate(const placement& place) = 0;

  [[nodiscard]] virtual bool has_idle() const = 0;
  /// No work may still use its free memory, and no graph may name it.
  virtual void release_idle() = 0;
  [[nodiscard]] virtual bool empty() const noexcept = 0;

 protected:
  /// Counts `bytes` against the pool's limit if `acquire` then gives an address, which it returns.
  template <class Acquire>
  std::uintptr_t charged(std::size_t bytes, Acquire acquire) {
    if (!region_.charge(bytes, label_)) return 0;
    try {
      const std::uintptr_t base = acquire();
      if (base == 0) region_.discharge(bytes, label_);
      return base;
    } catch (...) {
      region_.discharge(bytes, label_);
      throw;
    }
  }

  framework_pool& pool_;
  region& region_;
  const segment_label label_;
  free_ranges free_;
};

}  // namespace cupool::python
