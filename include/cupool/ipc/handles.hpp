// Sharing over a transport of the user's own, such as MPI. Order and lifetime are then the user's too.
#pragma once

#include <cupool/detail/base/descriptor.hpp>
#include <cupool/ipc/error.hpp>
#include <cupool/ipc/limits.hpp>
#include <cupool/resources.hpp>
#include <memory>
#include <type_traits>
#include <utility>

CUPOOL_BEGIN_NAMESPACE
namespace ipc {

namespace detail {
class lent_block;
class pool_import;
class segment_import;
}  // namespace detail

/// Versioned bytes that name a pool and its GPU or NUMA node.
struct pool_description {
  alignas(8) unsigned char bytes[112];
};

/// Versioned bytes that name a block of a pool.
struct block_handle {
  alignas(8) unsigned char bytes[128];
};

static_assert(std::is_trivially_copyable_v<pool_description> && std::is_trivially_copyable_v<block_handle>);

/// All that another process needs to import a pool. Send the description as bytes and the descriptor, which a
/// fabric pool does not have, through a Unix socket or inheritance.
class pool_handle {
 public:
  pool_handle() = default;

  /// Takes over `fd`, and makes it close-on-exec.
  CUPOOL_API explicit pool_handle(const pool_description& description, int fd = -1) noexcept;

  [[nodiscard]] const pool_description& description() const noexcept { return description_; }
  [[nodiscard]] int fd() const noexcept { return fd_.get(); }

 private:
  pool_description description_{};
  cupool::detail::unique_fd fd_;
};

/// `type` chooses for a pool that has both kinds of handle; by default the descriptor.
CUPOOL_API pool_handle export_pool(const memory_pool_base& pool,
                                   cudaMemAllocationHandleType type = cudaMemHandleTypeNone);

template <class Resource, class = decltype(std::declval<const Resource&>().pool())>
pool_handle export_pool(const Resource& resource, cudaMemAllocationHandleType type = cudaMemHandleTypeNone) {
  return export_pool(resource.pool(), type);
}

/// Keeps a block from reuse, even after it is freed. Destroy it after every importer has destroyed its
/// `imported_block`, or has died.
class exported_block {
 public:
  exported_block() = default;

  [[nodiscard]] const block_handle& handle() const noexcept { return handle_; }

 private:
  template <class Resource>
  friend exported_block export_block(const Resource&, const void*, std::size_t);

  struct loan_ender {
    CUPOOL_API void operator()(detail::lent_block* block) const noexcept;
  };

  CUPOOL_API exported_block(const memory_pool_base& from, const void* pointer, std::size_t bytes);

  std::unique_ptr<detail::lent_block, loan_ender> block_;
  block_handle handle_{};
};

/// `bytes` at `pointer` must lie in a live block of `resource`.
template <class Resource>
exported_block export_block(const Resource& resource, const void* pointer, std::size_t bytes) {
  return exported_block{resource.pool(), pointer, bytes};
}

/// Another process's block. Copies share one mapping. All work on it must have ended before the last one
/// goes.
class imported_block {
 public:
  imported_block() = default;

  [[nodiscard]] void* data() const noexcept { return segment_ ? data_ : nullptr; }
  [[nodiscard]] std::size_t size() const noexcept { return segment_ ? size_ : 0; }

 private:
  friend class imported_pool;

  std::shared_ptr<const detail::segment_import> segment_;
  void* data_ = nullptr;
  std::size_t size_ = 0;
};

/// Another process's pool. It cannot allocate. Its blocks keep it alive.
class imported_pool {
 public:
  /// The handle is not needed afterwards. A pinned pool, or one on another node, is made accessible from the
  /// current GPU.
  CUPOOL_API explicit imported_pool(const pool_handle& handle);

  // No move, so that there is no empty state.
  imported_pool(const imported_pool&) = default;
  imported_pool& operator=(const imported_pool&) = default;

  /// The GPU that has the memory, as this process numbers them. -1 for pinned memory, or on another node.
  [[nodiscard]] CUPOOL_API int device() const noexcept;

  /// The node of a pinned pool, or -1.
  [[nodiscard]] CUPOOL_API int numa_id() const noexcept;

  CUPOOL_API void enable_access_from(int device) const;

  /// The block may be used once the exporter's work on it, its allocation included, has ended.
  CUPOOL_API imported_block import_block(const block_handle& handle) const;

 private:
  std::shared_ptr<const detail::pool_import> pool_;
};

}  // namespace ipc
CUPOOL_END_NAMESPACE
