// What to tell someone who has a file about memory, but no trace.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace cupool::replay {

/// For a file that has no header. `start` is its first text.
inline std::optional<std::string> advice_on_format(std::string_view start) {
  const std::string to_record =
      "Record a trace with `cupool run --trace FILE COMMAND`, or give `cupool convert` a memory snapshot "
      "from "
      "torch.cuda.memory._dump_snapshot";
  const auto has = [&](std::string_view text) { return start.find(text) != std::string_view::npos; };

  constexpr char pickle_mark = '\x80', oldest_protocol = 2, newest_protocol = 5;
  if (start.size() > 1 && start[0] == pickle_mark && start[1] >= oldest_protocol &&
      start[1] <= newest_protocol) {
    return "this is a Python pickle, such as a PyTorch memory snapshot. Make a trace of it first: "
           "`cupool convert SNAPSHOT > trace.csv`";
  }
  const std::size_t first = start.find_first_not_of("\xEF\xBB\xBF \t\r\n");
  if (first == std::string_view::npos || (start[first] != '{' && start[first] != '[') || !has("\""))
    return {};
  if (has("\"traceEvents\"") || has("\"schemaVersion\"") || has("\"ph\""))
    return "this is a profiler's JSON, whose events give no block's stream. " + to_record;
  return "this is JSON, and a trace is CSV. " + to_record;
}

}  // namespace cupool::replay
