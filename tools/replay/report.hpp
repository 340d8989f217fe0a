// The HTML report: one page with no script and no outside file.
#pragma once

#include <string>

#include "replay.hpp"

namespace cupool::replay {

std::string report_html(const trace& trace, const options& options, const outcome& outcome);

}  // namespace cupool::replay
