// The part of a pool that any library can use, whatever release or string ABI it was built with.
#pragma once

#include <cupool/detail/base/process.hpp>
#include <cupool/properties.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// A resource can reach a library through a C interface, past the checks of the linker. These calls then run
/// the code of the library that made the pool. So the data and the order of the methods must never change;
/// new methods go last, and need `revision` raised and checked.
class CUPOOL_EXPORTED pool_interface {
 public:
  /// One for each layout in the process.
  const process_state* const maker = &process();
  const int revision = 2;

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
  virtual void set_access_from(int device, bool granted) = 0;
  virtual bool is_accessible_from(int device) = 0;
  /// Fills in a struct of `size` bytes, since later releases may have more fields.
  virtual void statistics(pool_statistics* result, std::size_t size) = 0;

  // From revision 2.
  [[nodiscard]] virtual backing backing_in_effect() const noexcept = 0;

  /// Whether this library may run its own code on the pool. May wrongly say no before its first other use of
  /// cupool.
  [[nodiscard]] CUPOOL_INLINE bool has_known_layout() const noexcept {
    return maker == known_here<process_state>.load(std::memory_order_relaxed);
  }
};

}  // namespace detail
CUPOOL_END_NAMESPACE
