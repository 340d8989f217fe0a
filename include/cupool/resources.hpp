// The cuda::mr resources over the three kinds of pool.
#pragma once

#include <cstddef>
#include <cupool/detail/adapters/resource_parts.hpp>
#include <cupool/detail/base/version.hpp>
#include <cupool/detail/hit/null_stream.hpp>
#include <cupool/pools.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Both generations of CCCL's method names, on every CCCL version. The size and alignment given to a free are
/// not needed to find the block.
template <class Pool>
class basic_resource {
 public:
  /// Usable by work that is queued on `stream` afterwards.
  [[nodiscard]] void* allocate(cuda::stream_ref stream, std::size_t bytes,
                               std::size_t alignment = default_alignment) const {
    return allocate_in_pool(ref(), parts_.scope.tag(), stream_of(*this, stream), bytes, alignment);
  }

  /// Null where `allocate` would wait for the GPU or throw `out_of_memory`, and for zero bytes. It calls no
  /// handler, and breaks no capture. Like a kernel's launch, it can block while a launch queue is full.
  [[nodiscard]] void* try_allocate(cuda::stream_ref stream, std::size_t bytes,
                                   std::size_t alignment = default_alignment) const {
    return try_allocate_in_pool(ref(), parts_.scope.tag(), stream_of(*this, stream), bytes, alignment);
  }

  /// No new owner touches the memory before the work now queued on `stream` has ended.
  /// On a thread with no context, a default stream stands for that of every active device.
  void deallocate(cuda::stream_ref stream, void* pointer, std::size_t bytes,
                  std::size_t /*alignment*/ = default_alignment) const noexcept {
    ref().deallocate(stream_of(*this, stream), pointer, bytes);
  }

  /// Usable at once, on every stream.
  [[nodiscard]] void* allocate_sync(std::size_t bytes, std::size_t alignment = default_alignment) const {
    return allocate_in_pool(ref(), parts_.scope.tag(), nullptr, bytes, alignment);
  }

  /// The caller's own work on the memory must have ended.
  void deallocate_sync(void* pointer, std::size_t bytes,
                       std::size_t /*alignment*/ = default_alignment) const noexcept {
    ref().deallocate(nullptr, pointer, bytes);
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
  CUPOOL_DETAIL_NEEDS_STREAM_SINCE_3_1 void deallocate(void* pointer, std::size_t bytes,
                                                       std::size_t alignment) const noexcept {
    deallocate_sync(pointer, bytes, alignment);
  }
  CUPOOL_DETAIL_NEEDS_STREAM void deallocate(void* pointer, std::size_t bytes) const noexcept {
    deallocate_sync(pointer, bytes);
  }

  /// `allocate(0, n)` would mean zero bytes, not the null stream. Pass `cudaStream_t{}`.
  void* allocate(std::nullptr_t, std::size_t) const = delete;

  /// Makes the reuse of the block that contains `pointer` also wait for what `other` has queued now. `other`
  /// is never touched again.
  void record_use(const void* pointer, cuda::stream_ref other) const {
    record_use_in_pool(ref(), pointer, stream_of(*this, other));
  }

  /// Like `record_use`, but for what `other` has queued at the block's free. `other` must live until then,
  /// and cannot be a per-thread default stream. No other thread may begin or end a capture on it during that
  /// free. If cupool notices one in time, it keeps the block until the next free on `other` or wait for the
  /// whole device, and that stream's graphs do not keep it alive.
  void record_stream(const void* pointer, cuda::stream_ref other) const {
    record_stream_in_pool(ref(), pointer, stream_of(*this, other));
  }

  [[nodiscard]] Pool& pool() noexcept { return parts_.pool; }
  [[nodiscard]] const Pool& pool() const noexcept { return parts_.pool; }

  /// They have the same pool, and the same scope or none. Any resource of a pool can free all its blocks.
  friend bool operator==(const basic_resource& a, const basic_resource& b) noexcept {
    return a.parts_.pool == b.parts_.pool && a.parts_.scope.tag() == b.parts_.scope.tag();
  }
  friend bool operator!=(const basic_resource& a, const basic_resource& b) noexcept { return !(a == b); }

  friend null_stream null_stream_of(const basic_resource& resource) noexcept {
    return resource.parts_.null_meaning;
  }

  friend scope_ref scope_of(const basic_resource& resource) noexcept { return resource.parts_.own_scope(); }

  /// Never null: spells out which default stream the resource means.
  friend CUstream stream_of(const basic_resource& resource, cuda::stream_ref stream) noexcept {
    return resource.parts_.null_meaning.resolve(stream.get());
  }

 protected:
  basic_resource(const Pool& pool, null_stream meaning, scope_ref scope = {}) noexcept
      : parts_{pool, meaning, std::move(scope)} {}
  basic_resource(pool_ref&& pool, null_stream meaning) noexcept : parts_{std::move(pool), meaning} {}

  /// It copies no handle, whose count all of a tenant's threads share.
  [[nodiscard]] scope_ref::figures read_scope() const noexcept {
    return parts_.has_own_scope() ? parts_.scope.read() : scope_ref::figures{};
  }

  /// Its blocks count in a new scope from now on, inside the one that it had.
  void enter_scope(std::string_view name, std::size_t limit) {
    parts_.scope = open_scope(ref(), std::move(parts_.scope), name, limit);
  }

 private:
  [[nodiscard]] const pool_ref& ref() const noexcept { return ref_of(parts_.pool); }

  resource_parts<Pool> parts_;
};

struct any_pool : memory_pool_base {
  explicit any_pool(const memory_pool_base& pool) noexcept : memory_pool_base(pool) {}
};

/// Any of the three resources, without its kind.
class sliced_resource : public basic_resource<any_pool> {
 public:
  template <class Pool>
  explicit sliced_resource(const basic_resource<Pool>& resource) noexcept
      : basic_resource{any_pool{resource.pool()}, null_stream_of(resource), scope_of(resource)} {}
};

/// All of `Resource` but its default constructor, which cannot be inherited.
template <class Resource, class Pool, class... Properties>
class pool_resource : public basic_resource<Pool>,
                      public cccl_queries<Resource, Properties...>,
                      public with_property<Resource, Properties>... {
 public:
  /// Keeps the pool alive.
  pool_resource(const Pool& pool, null_stream meaning = null_stream_here) noexcept
      : basic_resource<Pool>{pool, meaning} {}
  /// Over someone else's pool, which it never owns, tunes or caches.
  explicit pool_resource(cudaMemPool_t native, null_stream meaning = null_stream_here)
      : basic_resource<Pool>{Pool{foreign_pool{native}}, meaning} {}
  pool_resource(int) = delete;
  pool_resource(std::nullptr_t) = delete;

 protected:
  pool_resource(memory_kind kind, null_stream meaning)
      : basic_resource<Pool>{default_pool(kind, default_device()), meaning} {}
};

}  // namespace detail

// Each resource is built from a pool, from a cudaMemPool_t, or from nothing, for the current device's default
// pool.

class device_memory_resource
    : public detail::pool_resource<device_memory_resource, device_memory_pool, cuda::mr::device_accessible> {
 public:
  using pool_resource::pool_resource;
  device_memory_resource(detail::null_stream meaning = detail::null_stream_here)
      : pool_resource{detail::memory_kind::device, meaning} {}
};
static_assert(detail::is_resource_with<device_memory_resource, cuda::mr::device_accessible>);

class pinned_memory_resource
    : public detail::pool_resource<pinned_memory_resource, pinned_memory_pool, cuda::mr::device_accessible,
                                   cuda::mr::host_accessible> {
 public:
  using pool_resource::pool_resource;
  pinned_memory_resource(detail::null_stream meaning = detail::null_stream_here)
      : pool_resource{detail::memory_kind::pinned, meaning} {}
};
static_assert(
    detail::is_resource_with<pinned_memory_resource, cuda::mr::device_accessible, cuda::mr::host_accessible>);

class managed_memory_resource
    : public detail::pool_resource<managed_memory_resource, managed_memory_pool, cuda::mr::device_accessible,
                                   cuda::mr::host_accessible> {
 public:
  using pool_resource::pool_resource;
  managed_memory_resource(detail::null_stream meaning = detail::null_stream_here)
      : pool_resource{detail::memory_kind::managed, meaning} {}
};
static_assert(detail::is_resource_with<managed_memory_resource, cuda::mr::device_accessible,
                                       cuda::mr::host_accessible>);

CUPOOL_END_NAMESPACE
