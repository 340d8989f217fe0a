// The figures of a replay, as JSON.
#pragma once

#include <functional>
#include <string>

#include "replay.hpp"

namespace cupool::replay {

using text_sink = std::function<void(const std::string&)>;

void write_json(const trace& trace, const options& options, const outcome& outcome, const text_sink& write);

}  // namespace cupool::replay
