// Noticing exit, fork and compute-sanitizer.
#pragma once

#include <cupool/detail/base/abi.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Call after the driver has started: exit handlers run in reverse, so this one precedes the driver's.
void watch_exit_and_fork() noexcept;

bool under_compute_sanitizer() noexcept;

}  // namespace detail
CUPOOL_END_NAMESPACE
