// Whether a call may wait for the user's work.
#pragma once

#include <cupool/detail/base/abi.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

enum class waiting { forbidden, allowed };

}  // namespace detail
CUPOOL_END_NAMESPACE
