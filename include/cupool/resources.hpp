// The cuda::mr resources over the three kinds of pool.
#pragma once

#include <cstddef>
#include <cupool/detail/version.hpp>
#include <cupool/pools.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// What the null stream means in one file. It travels as a default argument, which is evaluated in the
/// calling file: of an inline body with an #ifdef, the linker would keep one copy.
struct null_stream {
  constexpr explicit null_stream(bool is_per_thread) noexcept : per_thread{is_per_thread} {}

  bool per_thread;
};

#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
constexpr null_stream null_stream_here{true};
#else
constexpr null_stream null_stream_here{false};
#endif

/// Both generations of CCCL's method names, on every CCCL version. The size and alignment given to a free are
/// not needed to find the block.
template <class Pool>
class basic_resource {
 public:
  /// Usable by work that is queued on `stream` afterwards.
  [[nodiscard]] void* allocate(cuda::stream_ref stream, std::size_t bytes,
                               std::size_t alignment = default_alignment) const {
    return allocate_from(state(), stream_of(*this, stream), bytes, alignment);
  }

  /// No new owner touches the memory before the work now queued on `stream` has ended.
  void deallocate(cuda::stream_ref stream, void* pointer, std::size_t bytes,
                  std::size_t /*alignment*/ = default_alignment) const noexcept {
    deallocate_to(state(), stream_of(*this, stream), pointer, bytes);
  }

  /// Usable at once, on every stream.
  [[nodiscard]] void* allocate_sync(std::size_t bytes, std::size_t alignment = default_alignment) const {
    return allocate_from(state(), nullptr, bytes, alignment);
  }

  /// The caller's own work on the memory must have ended.
  void deallocate_sync(void* pointer, std::size_t bytes,
                       std::size_t /*alignment*/ = default_alignment) const noexcept {
    deallocate_to(state(), nullptr, pointer, bytes);
  }

  // The names of CCCL 2.8 and 3.0.
  [[nodiscard]] void* allocate_async(std::size_t bytes, std::size_t alignment,
                                     cuda::stream_ref stream) const {
    return allocate(stream, bytes, alignment);
  }
  [[nodiscard]] void* allocate_async(std::size_t bytes, cuda::stream_ref stream) const {
    return allocate(stream, bytes);
  }
  void deallocate_async(void* pointer, std::size_t bytes, std::size_t alignment,
                        cuda::stream_ref stream) const noexcept {
    deallocate(stream, pointer, bytes, alignment);
  }
  void deallocate_async(void* pointer, std::size_t bytes, cuda::stream_ref stream) const noexcept {
    deallocate(stream, pointer, bytes);
  }
  [[nodiscard]] void* allocate(std::size_t bytes, std::size_t alignment = default_alignment) const {
    return allocate_sync(bytes, alignment);
  }
  void deallocate(void* pointer, std::size_t bytes,
                  std::size_t alignment = default_alignment) const noexcept {
    deallocate_sync(pointer, bytes, alignment);
  }

  /// `allocate(0, n)` would mean zero bytes, not the null stream. Pass `cudaStream_t{}`.
  void* allocate(std::nullptr_t, std::size_t) const = delete;

  /// Makes the reuse of the block that contains `pointer` also wait for what `other` has queued now. `other`
  /// is never touched again.
  void record_use(const void* pointer, cuda::stream_ref other) const {
    state().record_use(pointer, stream_of(*this, other));
  }

  /// Like `record_use`, but for what `other` has queued at the block's free. `other` must live until then,
  /// and cannot be a per-thread default stream. No other thread may begin or end a capture on it during that
  /// free.
  void record_stream(const void* pointer, cuda::stream_ref other) const {
    state().record_stream(pointer, stream_of(*this, other));
  }

  [[nodiscard]] Pool& pool() noexcept { return pool_; }
  [[nodiscard]] const Pool& pool() const noexcept { return pool_; }

  /// Equal resources can free each other's blocks.
  friend bool operator==(const basic_resource& a, const basic_resource& b) noexcept {
    return a.pool_ == b.pool_;
  }
  friend bool operator!=(const basic_resource& a, const basic_resource& b) noexcept { return !(a == b); }

  /// Never null: spells out which default stream the resource means.
  friend CUstream stream_of(const basic_resource& resource, cuda::stream_ref stream) noexcept {
    return stream.get() != nullptr ? stream.get() : resource.null_stream_;
  }

 protected:
  basic_resource(const Pool& pool, null_stream meaning) noexcept
      : pool_{pool}, null_stream_{meaning.per_thread ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY} {}

 private:
  [[nodiscard]] pool_state& state() const noexcept { return *interface_of(pool_); }

  Pool pool_;
  CUstream null_stream_;
};

struct any_pool : memory_pool_base {
  explicit any_pool(const memory_pool_base& pool) noexcept : memory_pool_base(pool) {}
};

/// Any of the three resources, without its kind.
class sliced_resource : public basic_resource<any_pool> {
 public:
  template <class Pool>
  explicit sliced_resource(const basic_resource<Pool>& resource) noexcept
      : basic_resource{any_pool{resource.pool()},
                       null_stream{stream_of(resource, cudaStream_t{}) == CU_STREAM_PER_THREAD}} {}
};

}  // namespace detail

// Each resource is built from nothing, for the current device's default pool; from a pool, which it keeps
// alive; or from someone else's cudaMemPool_t, which it never owns, tunes or caches.

class device_memory_resource
    : public detail::basic_resource<device_memory_pool>,
      public detail::cccl_queries<device_memory_resource, cuda::mr::device_accessible> {
 public:
  device_memory_resource(detail::null_stream meaning = detail::null_stream_here)
      : basic_resource{default_device_pool(), meaning} {}
  device_memory_resource(const device_memory_pool& pool,
                         detail::null_stream meaning = detail::null_stream_here) noexcept
      : basic_resource{pool, meaning} {}
  explicit device_memory_resource(cudaMemPool_t native,
                                  detail::null_stream meaning = detail::null_stream_here)
      : basic_resource{device_memory_pool{detail::foreign_pool{native}}, meaning} {}
  device_memory_resource(int) = delete;
  device_memory_resource(std::nullptr_t) = delete;

  friend constexpr void get_property(const device_memory_resource&, cuda::mr::device_accessible) noexcept {}
};
static_assert(detail::is_resource_with<device_memory_resource, cuda::mr::device_accessible>);

class pinned_memory_resource
    : public detail::basic_resource<pinned_memory_pool>,
      public detail::cccl_queries<pinned_memory_resource, cuda::mr::device_accessible,
                                  cuda::mr::host_accessible> {
 public:
  pinned_memory_resource(detail::null_stream meaning = detail::null_stream_here)
      : basic_resource{default_pinned_pool(), meaning} {}
  pinned_memory_resource(const pinned_memory_pool& pool,
                         detail::null_stream meaning = detail::null_stream_here) noexcept
      : basic_resource{pool, meaning} {}
  explicit pinned_memory_resource(cudaMemPool_t native,
                                  detail::null_stream meaning = detail::null_stream_here)
      : basic_resource{pinned_memory_pool{detail::foreign_pool{native}}, meaning} {}
  pinned_memory_resource(int) = delete;
  pinned_memory_resource(std::nullptr_t) = delete;

  friend constexpr void get_property(const pinned_memory_resource&, cuda::mr::device_accessible) noexcept {}
  friend constexpr void get_property(const pinned_memory_resource&, cuda::mr::host_accessible) noexcept {}
};
static_assert(
    detail::is_resource_with<pinned_memory_resource, cuda::mr::device_accessible, cuda::mr::host_accessible>);

class managed_memory_resource
    : public detail::basic_resource<managed_memory_pool>,
      public detail::cccl_queries<managed_memory_resource, cuda::mr::device_accessible,
                                  cuda::mr::host_accessible> {
 public:
  managed_memory_resource(detail::null_stream meaning = detail::null_stream_here)
      : basic_resource{default_managed_pool(), meaning} {}
  managed_memory_resource(const managed_memory_pool& pool,
                          detail::null_stream meaning = detail::null_stream_here) noexcept
      : basic_resource{pool, meaning} {}
  explicit managed_memory_resource(cudaMemPool_t native,
                                   detail::null_stream meaning = detail::null_stream_here)
      : basic_resource{managed_memory_pool{detail::foreign_pool{native}}, meaning} {}
  managed_memory_resource(int) = delete;
  managed_memory_resource(std::nullptr_t) = delete;

  friend constexpr void get_property(const managed_memory_resource&, cuda::mr::device_accessible) noexcept {}
  friend constexpr void get_property(const managed_memory_resource&, cuda::mr::host_accessible) noexcept {}
};
static_assert(detail::is_resource_with<managed_memory_resource, cuda::mr::device_accessible,
                                       cuda::mr::host_accessible>);

CUPOOL_END_NAMESPACE
