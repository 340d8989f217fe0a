// How one listener, such as the trace, hears of every allocation and free, and another of the exit.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cupool/detail/base/block_tag.hpp>
#include <cupool/detail/base/process.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Hears of a free before it and of an allocation after it, so that an address never seems to be live twice.
/// Synchronous calls give a null stream. Calls may still arrive after an observer was replaced.
struct allocation_observer {
  virtual void allocated(std::uint64_t pool, void* pointer, std::size_t bytes, CUstream stream,
                         block_tag tag) noexcept = 0;
  virtual void freed(std::uint64_t pool, void* pointer, std::size_t bytes, CUstream stream) noexcept = 0;
  virtual void failed(std::uint64_t pool, std::size_t bytes, CUstream stream, block_tag tag) noexcept = 0;

 protected:
  ~allocation_observer() = default;
};

inline void set_observer(allocation_observer* observer) noexcept {
  process().observer = observer;
  if (observer != nullptr) {
    process().mode |= process_state::observed;
  } else {
    process().mode &= ~process_state::observed;
  }
}

/// It hears nothing in a forked child.
struct exit_observer {
  /// While CUDA may still be called.
  virtual void before_exit() noexcept = 0;
  /// Of a block whose free does nothing, because the process or its interpreter is ending.
  virtual void freed_too_late(const void* pointer) noexcept = 0;
  virtual void after_globals() noexcept = 0;

 protected:
  ~exit_observer() = default;
};

/// Null if there is none to tell.
inline exit_observer* observer_of_exit() noexcept {
  return (process().mode & process_state::forked) == 0 ? process().at_exit.load() : nullptr;
}

inline void note_late_free(const void* pointer) noexcept {
  if (exit_observer* const observer = observer_of_exit()) observer->freed_too_late(pointer);
}

/// Called whenever a pool is created. The trace defines it.
void trace_if_environment_asks();

}  // namespace detail
CUPOOL_END_NAMESPACE
