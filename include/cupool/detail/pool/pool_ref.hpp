// What keeps a pool alive.
#pragma once

#include <cupool/detail/pool/pool_state.hpp>
#include <utility>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Like a `shared_ptr`, but threads that copy it do not slow each other. Libraries of every layout read its
/// data.
class pool_ref {
 public:
  pool_ref() noexcept = default;
  /// Takes over one count in `share`.
  pool_ref(pool_interface& pool, handle_share& share) noexcept : pool_{&pool}, share_{&share} {}

  CUPOOL_INLINE pool_ref(const pool_ref& other) noexcept : pool_{other.pool_}, share_{other.share_} {
    if (pool_ == nullptr) return;
    if (CUPOOL_LIKELY(pool_->has_known_layout())) {
      share_ = &static_cast<pool_state*>(pool_)->handles.copy(*share_);
    } else {
      share_->count.fetch_add(1, std::memory_order_relaxed);
    }
  }
  pool_ref(pool_ref&& other) noexcept : pool_{std::exchange(other.pool_, nullptr)}, share_{other.share_} {}

  pool_ref& operator=(pool_ref other) noexcept {
    std::swap(pool_, other.pool_);
    std::swap(share_, other.share_);
    return *this;
  }

  CUPOOL_INLINE ~pool_ref() {
    if (pool_ == nullptr) return;
    std::size_t count = share_->count.load(std::memory_order_relaxed);
    while (CUPOOL_LIKELY(count > 1)) {
      if (share_->count.compare_exchange_weak(count, count - 1, std::memory_order_release,
                                              std::memory_order_relaxed))
        return;
    }
    pool_->drop_handle(*share_);
  }

  [[nodiscard]] pool_interface* get() const noexcept { return pool_; }
  pool_interface& operator*() const noexcept { return *pool_; }
  pool_interface* operator->() const noexcept { return pool_; }
  explicit operator bool() const noexcept { return pool_ != nullptr; }

 private:
  pool_interface* pool_ = nullptr;
  handle_share* share_ = nullptr;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
