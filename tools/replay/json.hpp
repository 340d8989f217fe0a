// The figures of a replay, as JSON.
#pragma once

#include <string>

#include "replay.hpp"

namespace cupool::replay {

std::string json_text(const trace& trace, const options& options, const outcome& outcome);

}  // namespace cupool::replay
