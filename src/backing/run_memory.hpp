// What lies under a pool's runs: pages, or plain allocations. Either goes back only whole, so both are called
// pages here.
#pragma once

#include <cstdint>
#include <cupool/detail/base/extent.hpp>

#include "../base/mutex.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Thread-safe. Only `unmap` can block.
class run_memory {
 public:
  [[nodiscard]] virtual bool could_ever_hold(std::size_t bytes) const noexcept = 0;
  /// Pages that were mapped or unmapped.
  [[nodiscard]] virtual std::uint64_t calls() const noexcept = 0;

  /// The fewest pages from the top of `span` that make `enough`, or else all that lie wholly in it.
  [[nodiscard]] virtual extent whole_pages_in(extent span, std::size_t enough) const noexcept = 0;

  /// No work may still use these addresses. What the driver refuses is tried again at later calls.
  virtual void unmap(extent pages) noexcept CUPOOL_UNLOCKED = 0;

 protected:
  ~run_memory() = default;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
