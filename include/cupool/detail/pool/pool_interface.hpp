// The part of a pool that any library can use, whatever release or string ABI it was built with.
#pragma once

#include <cupool/detail/base/process.hpp>
#include <cupool/properties.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Counts some of a pool's handles. A library of another layout may add to a count, and take from one that is
/// above 1.
struct alignas(64) handle_share {
  std::atomic<std::size_t> count{0};
};

/// A resource can reach a library through a C interface, past the checks of the linker. These calls then run
/// the code of the library that made the pool. So the data and the order of the methods must never change;
/// new methods go last, and need `revision` raised and checked.
class CUPOOL_EXPORTED pool_interface {
 public:
  /// One for each layout in the process.
  const process_state* const maker = &process();
  const int revision = 3;

  virtual ~pool_interface() = default;

  /// A null `stream` means synchronous.
  virtual void* allocate(CUstream stream, std::size_t bytes, std::size_t alignment) = 0;
  virtual void deallocate(CUstream stream, void* pointer, std::size_t bytes) noexcept = 0;
  virtual void record_stream(const void* pointer, CUstream stream) = 0;
  virtual void record_use(const void* pointer, CUstream stream) = 0;

  [[nodiscard]] virtual CUmemoryPool handle() const noexcept = 0;
  [[nodiscard]] virtual int device() const noexcept = 0;
  [[nodiscard]] virtual location where() const noexcept = 0;
  virtual void trim_to(std::size_t bytes) = 0;
  virtual std::size_t attribute(CUmemPool_attribute which) = 0;
  virtual void set_attribute(CUmemPool_attribute which, std::size_t value) = 0;
  /// Checks all devices before it changes any. `flags` is a `CUmemAccess_flags`.
  virtual void set_access_from(const int* devices, std::size_t count, int flags) = 0;
  virtual bool is_accessible_from(int device) = 0;
  /// Fills in a struct of `size` bytes, since later releases may have more fields.
  virtual void statistics(pool_statistics* result, std::size_t size) = 0;
  [[nodiscard]] virtual backing backing_in_effect() const noexcept = 0;
  virtual bool owns(const void* pointer) = 0;
  /// See `block_cache::resize`.
  virtual bool resize(CUstream stream, void*& pointer, std::size_t old_bytes, std::size_t bytes) = 0;
  /// Whether a device reset has destroyed its memory.
  [[nodiscard]] virtual bool is_lost() const noexcept = 0;
  /// Takes 1 from a count, which may end the pool.
  virtual void drop_handle(handle_share& share) noexcept = 0;

  /// Whether this library may run its own code on the pool. May wrongly say no before its first other use of
  /// cupool.
  [[nodiscard]] CUPOOL_INLINE bool has_known_layout() const noexcept {
    return maker == known_here<process_state>.load(std::memory_order_relaxed);
  }
};

}  // namespace detail
CUPOOL_END_NAMESPACE
