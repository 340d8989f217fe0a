// Exporting and importing by handle.

#include <fcntl.h>

#include <cupool/ipc/handles.hpp>

#include "imports.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace ipc {

static_assert(sizeof(pool_description) == sizeof(detail::pool_record));
static_assert(sizeof(block_handle) == sizeof(detail::block_record));

namespace detail {

inline void require_handles(const pool_access& pool) {
  load_sharing();
  require_shareable(pool);
  if (pool.pages() != nullptr)
    refuse("export a handle of a pool on pages",
           "send its blocks over a channel, or use backing::driver_pool");
}

}  // namespace detail

pool_handle::pool_handle(const pool_description& description, int fd) noexcept
    : description_{description}, fd_{fd} {
  if (fd_) ::fcntl(fd, F_SETFD, FD_CLOEXEC);
}

pool_handle export_pool(const memory_pool_base& pool, cudaMemAllocationHandleType type) {
  const detail::pool_access access{pool};
  detail::require_handles(access);
  constexpr cudaMemAllocationHandleType descriptor = cudaMemHandleTypePosixFileDescriptor;
  if (type == cudaMemHandleTypeNone)
    type = detail::offers(access, descriptor) ? descriptor : cudaMemHandleTypeFabric;
  const bool fabric = type == cudaMemHandleTypeFabric;
  if ((!fabric && type != descriptor) || !detail::offers(access, type)) {
    detail::refuse(fabric ? "export a fabric handle" : "export a handle of type " + std::to_string(type),
                   "the pool was not created with that allocation_handle_type");
  }
  const detail::driver_scope scope{access.service()};
  auto record =
      detail::describe(access, fabric ? detail::handle_kind::fabric : detail::handle_kind::descriptor);
  if (fabric) record.fabric = detail::export_fabric(access);
  return pool_handle{detail::read_record<pool_description>(detail::bytes_of(record)),
                     fabric ? -1 : detail::export_pool_descriptor(pool.get()).release()};
}

exported_block::exported_block(const memory_pool_base& from, const void* pointer, std::size_t bytes) {
  const detail::pool_access pool{from};
  detail::require_handles(pool);
  detail::block_record record = detail::make_null_block(detail::id_of(pool));
  if (bytes != 0) {
    const detail::driver_scope scope{pool.service()};
    block_.reset(new detail::lent_block{pool, pointer, bytes});
    record = block_->within(block_->export_segment());
  }
  handle_ = detail::read_record<block_handle>(detail::bytes_of(record));
}

void exported_block::loan_ender::operator()(detail::lent_block* block) const noexcept { delete block; }

imported_pool::imported_pool(const pool_handle& handle) {
  const auto record = detail::read_record<detail::pool_record>(detail::bytes_of(handle.description()));
  detail::check(record);
  if (record.handle == detail::handle_kind::descriptor && handle.fd() < 0) {
    throw error{errc::missing_descriptor, "the pool's description came without its descriptor"};
  }
  detail::load_sharing();
  pool_ = std::make_shared<const detail::pool_import>(record, handle.fd());
  if (device() < 0) enable_access_from(detail::current_device());
}

int imported_pool::device() const noexcept { return pool_->device(); }
int imported_pool::numa_id() const noexcept { return pool_->record().numa_node; }
void imported_pool::enable_access_from(int device) const { pool_->enable_access_from(device); }

imported_block imported_pool::import_block(const block_handle& handle) const {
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

}  // namespace ipc
CUPOOL_END_NAMESPACE
