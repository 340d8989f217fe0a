#pragma once

#include "load.hpp"

namespace cupool::loads {

/// Runs the load once, on a new allocator. Throws if a block's contents were spoiled. Ends the process if the
/// allocator hangs.
figures measure(const load& what, const programs::contender& who);

}  // namespace cupool::loads
