// The figures of a replay, as a table and as sentences.
#pragma once

#include <string>
#include <vector>

#include "replay.hpp"

namespace cupool::replay {

/// The one that needed the most memory, with what was live. The trace must have one.
const failure& largest_failure(const trace& trace);

/// The first row is the heading.
std::vector<std::vector<std::string>> comparison(const outcome& outcome);

/// Sentences about failures, in the trace and in the replay.
std::vector<std::string> failure_notes(const trace& trace, const options& options, const outcome& outcome);

std::string describe_trace(const trace& trace);

/// The kind of pool, and each property that is not at its default.
std::string describe_pool(const options& options);

std::string describe_driver(const outcome& outcome);

std::string table_text(const trace& trace, const options& options, const outcome& outcome);

}  // namespace cupool::replay
