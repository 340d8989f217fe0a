// What keeps a pool alive, and keeps this library's code off the pools of unlike builds.
#pragma once

#include <cupool/detail/hit/pool_front.hpp>
#include <utility>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

CUPOOL_HIDDEN inline pool_mark unlike_pool{nullptr};

[[noreturn]] CUPOOL_SLOW_PATH void refuse_unlike_pool();
CUPOOL_SLOW_PATH void report_unlike_pool(void* pointer, std::size_t bytes) noexcept;

/// Like a `shared_ptr`, but threads that copy it do not slow each other.
class pool_ref {
 public:
  pool_ref() noexcept = default;
  /// Takes over one count in `share`.
  pool_ref(pool_front& pool, handle_share& share) noexcept : pool_{&pool}, share_{&share} {}

  /// An unlike build's pool cannot be kept alive, so the copy of its handle points to a stand-in.
  CUPOOL_DETAIL_ANY_CALLER CUPOOL_INLINE pool_ref(const pool_ref& other) noexcept {
    if (!other) return;
    if (CUPOOL_LIKELY(other.is_ours())) {
      pool_ = other.pool_;
      share_ = &front().handles.copy(*other.share_);
    } else {
      pool_ = stand_in();
    }
  }
  pool_ref(pool_ref&& other) noexcept : pool_{std::exchange(other.pool_, nullptr)}, share_{other.share_} {}

  CUPOOL_DETAIL_ANY_CALLER pool_ref& operator=(pool_ref other) noexcept {
    std::swap(pool_, other.pool_);
    std::swap(share_, other.share_);
    return *this;
  }

  CUPOOL_DETAIL_ANY_CALLER CUPOOL_INLINE ~pool_ref() {
    if (pool_ == nullptr || CUPOOL_UNLIKELY(!is_ours())) return;
    std::size_t count = share_->count.load(std::memory_order_relaxed);
    while (CUPOOL_LIKELY(count > 1)) {
      if (share_->count.compare_exchange_weak(count, count - 1, std::memory_order_release,
                                              std::memory_order_relaxed))
        return;
    }
    front().drop_handle(*share_);
  }

  [[nodiscard]] CUPOOL_INLINE bool is_ours() const noexcept { return pool_->maker == &process(); }

  /// Throws `std::invalid_argument` for an unlike build's pool.
  CUPOOL_INLINE pool_front& operator*() const {
    if (CUPOOL_UNLIKELY(!is_ours())) refuse_unlike_pool();
    return front();
  }

  CUPOOL_INLINE void* allocate(CUstream stream, std::size_t bytes, std::size_t alignment) const {
    return (**this).allocate(stream, bytes, alignment);
  }
  CUPOOL_INLINE void deallocate(CUstream stream, void* pointer, std::size_t bytes) const noexcept {
    if (CUPOOL_UNLIKELY(!is_ours())) return report_unlike_pool(pointer, bytes);
    front().deallocate(stream, pointer, bytes);
  }

  explicit operator bool() const noexcept { return pool_ != nullptr; }
  bool operator==(const pool_ref& other) const noexcept { return pool_ == other.pool_; }

 private:
  /// The copy is compiled for the device too, where it could not name a host variable.
  CUPOOL_INLINE static pool_mark* stand_in() noexcept { return &unlike_pool; }

  [[nodiscard]] CUPOOL_INLINE pool_front& front() const noexcept { return *static_cast<pool_front*>(pool_); }

  pool_mark* pool_ = nullptr;
  handle_share* share_ = nullptr;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
