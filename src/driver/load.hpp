// Starting the driver, and knowing whether it may be called.
#pragma once

#include <cupool/detail/base/process.hpp>
#include <cupool/errors.hpp>
#include <string>

#include "table.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline void require_driver_usable() {
  if (driver_usable()) return;
  if ((process().mode & process_state::forked) != 0) {
    throw cuda_error{cudaErrorInitializationError,
                     "cupool: CUDA cannot be used in a child forked after it started: fork earlier, or exec"};
  }
  throw cuda_error{cudaErrorCudartUnloading, "cupool: CUDA cannot be used after exit has begun"};
}

/// Starts the system's driver, unless it or a replacement has been started. A failure is tried again next
/// time.
void load_driver();

inline bool driver_started() noexcept { return the_driver().ready; }

/// Lets the GPU get on between two polls. Waits are counted in these pauses.
inline void pause_for_gpu() CUPOOL_UNLOCKED { driver().pause(); }

inline std::chrono::nanoseconds read_clock() noexcept { return driver().clock(); }

/// For what the driver or the machine cannot do. `action` completes "cannot ...".
[[noreturn]] inline void unsupported(const std::string& action, const std::string& reason) {
  throw cuda_error{cudaErrorNotSupported, "cupool: cannot " + action + ": " + reason};
}

}  // namespace detail
CUPOOL_END_NAMESPACE
