// One mapping of host memory, which can be pinned after it has its contents.
#pragma once

#include "../driver/host_memory.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Ending one that is pinned waits for the device.
class host_block {
 public:
  /// Throws `std::bad_alloc` if the kernel refuses.
  host_block(int device, std::size_t bytes) CUPOOL_UNLOCKED : span_{map_near(device, bytes), bytes} {
    if (span_.base == 0) throw std::bad_alloc{};
  }
  host_block(const host_block&) = delete;
  host_block& operator=(const host_block&) = delete;

  /// While the driver still has it, its addresses must not serve anything else.
  ~host_block() {
    if (try_unpin() || try_unpin()) unmap_host_pages(reinterpret_cast<void*>(span_.base), span_.size);
  }

  [[nodiscard]] extent span() const noexcept { return span_; }

  /// A device reset ends that.
  [[nodiscard]] bool is_pinned() const { return !pinned_in_.destroyed(); }

  /// In the current context. A refusal costs only speed.
  void try_pin() CUPOOL_UNLOCKED {
    const context_ref current = current_context();
    if (!is_pinned() && try_register(span_)) pinned_in_ = current;
  }

 private:
  bool try_unpin() noexcept try {
    if (!is_pinned()) return true;
    const context_scope scope{pinned_in_.handle};
    return try_unregister(span_.base);
  } catch (...) {
    return false;
  }

  const extent span_;
  context_ref pinned_in_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
