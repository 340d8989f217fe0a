// The figures of a replay, as a table or as JSON.
#pragma once

#include <string>
#include <vector>

#include "replay.hpp"

namespace cupool::replay {

/// The first row is the heading.
std::vector<std::vector<std::string>> comparison(const outcome& outcome);

/// Sentences about failures, in the trace and in the replay.
std::vector<std::string> failure_notes(const trace& trace, const options& options, const outcome& outcome);

std::string describe_trace(const trace& trace);

std::string describe_driver(const outcome& outcome);

std::string table_text(const trace& trace, const options& options, const outcome& outcome);

std::string json_text(const trace& trace, const options& options, const outcome& outcome);

}  // namespace cupool::replay
