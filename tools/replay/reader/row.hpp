// One row of a trace, as it is read.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <string_view>

#include "reader/scope_field.hpp"

namespace cupool::replay {

enum column : std::uint8_t {
  thread_column,
  time_column,
  action_column,
  pointer_column,
  size_column,
  stream_column,
  scope_column,
  column_count
};

inline constexpr std::array<const char*, column_count> column_titles{"Thread", "Time",   "Action", "Pointer",
                                                                     "Size",   "Stream", "Scope"};

// Values of the Stream column that are not handles.
inline constexpr std::uint64_t legacy_stream = 1;
inline constexpr std::uint64_t per_thread_stream = 2;
inline constexpr std::uint64_t no_stream = std::numeric_limits<std::uint64_t>::max();

enum class action : std::uint8_t { allocate, free, failure };

/// The text members last until the next row is read.
struct row {
  std::string_view thread;
  std::string_view time;
  action what;
  std::uint64_t pointer;
  std::uint64_t bytes;
  std::uint64_t stream;
  const scope_field* scope;  ///< Never null.
  column last_column;        ///< Scope and added columns do not count.
  std::string_view last_text;
  bool open_ended;        ///< The file ends with `last_text`: no quote, separator or line ending follows.
  bool scope_open_ended;  ///< The file ends with the Scope, or before it.
};

}  // namespace cupool::replay
