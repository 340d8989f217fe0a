// Sharing over a transport of the user's own, such as MPI. Order and lifetime are then the user's too.
#pragma once

#include <cupool/detail/ipc/imports.hpp>
#include <cupool/resources.hpp>
#include <memory>
#include <type_traits>
#include <utility>

CUPOOL_BEGIN_NAMESPACE
namespace ipc {

/// The largest block that can be shared.
inline constexpr std::size_t max_block_size = detail::segment_limit;

/// Versioned bytes that name a pool and its GPU or NUMA node.
struct pool_description {
  alignas(8) unsigned char bytes[sizeof(detail::pool_record)];
};

/// Versioned bytes that name a block of a pool.
struct block_handle {
  alignas(8) unsigned char bytes[sizeof(detail::block_record)];
};

static_assert(std::is_trivially_copyable_v<pool_description> && std::is_trivially_copyable_v<block_handle>);

/// All that another process needs to import a pool. Send the description as bytes and the descriptor, which a
/// fabric pool does not have, through a Unix socket or inheritance.
class pool_handle {
 public:
  pool_handle() = default;

  /// Takes over `fd`, and makes it close-on-exec.
  explicit pool_handle(const pool_description& description, int fd = -1) noexcept
      : description_{description}, fd_{fd} {
    if (fd_) ::fcntl(fd, F_SETFD, FD_CLOEXEC);
  }

  [[nodiscard]] const pool_description& description() const noexcept { return description_; }
  [[nodiscard]] int fd() const noexcept { return fd_.get(); }

 private:
  pool_description description_{};
  detail::unique_fd fd_;
};

/// `type` chooses for a pool that has both kinds of handle; by default the descriptor.
inline pool_handle export_pool(const memory_pool_base& pool,
                               cudaMemAllocationHandleType type = cudaMemHandleTypeNone) {
  detail::pool_state& state = *detail::state_of(pool);
  detail::load_sharing();
  detail::require_shareable(state);
  constexpr cudaMemAllocationHandleType descriptor = cudaMemHandleTypePosixFileDescriptor;
  if (type == cudaMemHandleTypeNone)
    type = detail::offers(state, descriptor) ? descriptor : cudaMemHandleTypeFabric;
  const bool fabric = type == cudaMemHandleTypeFabric;
  if ((!fabric && type != descriptor) || !detail::offers(state, type)) {
    detail::refuse(fabric ? "export a fabric handle" : "export a handle of type " + std::to_string(type),
                   "the pool was not created with that allocation_handle_type");
  }
  const detail::driver_scope scope{state.home};
  auto record =
      detail::describe(state, fabric ? detail::handle_kind::fabric : detail::handle_kind::descriptor);
  if (fabric) record.fabric = detail::export_fabric(state);
  return pool_handle{detail::read_record<pool_description>(detail::bytes_of(record)),
                     fabric ? -1 : detail::export_descriptor(state).release()};
}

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

  exported_block(const std::shared_ptr<detail::pool_state>& pool, const void* pointer, std::size_t bytes) {
    detail::load_sharing();
    detail::require_shareable(*pool);
    detail::block_record record = detail::make_null_block(detail::id_of(*pool));
    if (bytes != 0) {
      const detail::driver_scope scope{pool->home};
      block_ = detail::lent_block{pool, pointer, bytes};
      record = block_.within(block_.export_segment());
    }
    handle_ = detail::read_record<block_handle>(detail::bytes_of(record));
  }

  detail::lent_block block_;
  block_handle handle_{};
};

/// `bytes` at `pointer` must lie in a live block of `resource`.
template <class Resource>
exported_block export_block(const Resource& resource, const void* pointer, std::size_t bytes) {
  return exported_block{detail::state_of(resource.pool()), pointer, bytes};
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
  explicit imported_pool(const pool_handle& handle) {
    const auto record = detail::read_record<detail::pool_record>(detail::bytes_of(handle.description()));
    detail::check(record);
    if (record.handle == detail::handle_kind::descriptor && handle.fd() < 0) {
      throw error{errc::missing_descriptor, "the pool's description came without its descriptor"};
    }
    detail::load_sharing();
    pool_ = std::make_shared<const detail::pool_import>(record, handle.fd());
    if (device() < 0) enable_access_from(detail::current_device());
  }

  // No move, so that there is no empty state.
  imported_pool(const imported_pool&) = default;
  imported_pool& operator=(const imported_pool&) = default;

  /// The GPU that has the memory, as this process numbers them. -1 for pinned memory, or on another node.
  [[nodiscard]] int device() const noexcept { return pool_->device(); }

  /// The node of a pinned pool, or -1.
  [[nodiscard]] int numa_id() const noexcept { return pool_->record().numa_node; }

  void enable_access_from(int device) const { pool_->enable_access_from(device); }

  /// The block may be used once the exporter's work on it, its allocation included, has ended.
  imported_block import_block(const block_handle& handle) const {
    const auto record = detail::read_record<detail::block_record>(detail::bytes_of(handle));
    detail::check(record);
    if (record.pool != pool_->record().id) detail::refuse("import this block", "it belongs to another pool");
    detail::require_driver_usable();
    imported_block block;
    if (record.size == 0) return block;
    block.segment_ = std::make_shared<const detail::segment_import>(pool_, record);
    block.data_ = block.segment_->locate(record);
    block.size_ = record.size;
    return block;
  }

 private:
  std::shared_ptr<const detail::pool_import> pool_;
};

}  // namespace ipc
CUPOOL_END_NAMESPACE
