// Every scope of a trace, as a JSON array.
#pragma once

#include <iomanip>
#include <sstream>

#include "json.hpp"
#include "scope_summary.hpp"

namespace cupool::replay {

/// Writes a scope a line, in pieces: as one document, a million scopes would outweigh their trace.
inline void write_scopes_json(const trace& trace, const text_sink& write) {
  constexpr std::streamoff piece_bytes = 1 << 16;
  std::ostringstream piece;
  piece << '[';
  const char* separator = "\n";
  for (const std::uint32_t index : scopes_by_peak(trace)) {
    const scope& each = trace.scopes[index];
    // A path is printable UTF-8, in which JSON escapes just what std::quoted does.
    piece << separator << R"(    {"path": )" << std::quoted(scope_path(trace, index))
          << R"(, "live_peak_bytes": )" << each.live_peak << R"(, "allocations": )" << each.allocations
          << R"(, "failed_allocations": )" << each.failures << R"(, "unfreed_blocks": )"
          << each.unfreed_blocks << R"(, "unfreed_bytes": )" << each.unfreed_bytes << '}';
    separator = ",\n";
    if (piece.tellp() < piece_bytes) continue;
    write(piece.str());
    piece.str({});
  }
  write(piece.str() + "\n  ]");
}

}  // namespace cupool::replay
