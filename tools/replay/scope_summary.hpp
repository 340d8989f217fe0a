// A trace's scopes, as text that is safe to show.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "trace_reader.hpp"

namespace cupool::replay {

inline constexpr const char* scope_heading = "Scope";

// The most bytes that a path takes in a terminal's table or a tooltip, and where it can wrap.
inline constexpr std::size_t narrow_label = 60;
inline constexpr std::size_t wide_label = 240;

/// Printable UTF-8 that no other scope shares: `\` and `/` in a name follow a `\`, and a byte that cannot be
/// shown is `\xNN`. Empty for `no_scope`.
std::string scope_path(const trace& trace, std::uint32_t index);

/// The path, with "..." for its middle if it has more than `longest` bytes.
std::string scope_label(const trace& trace, std::uint32_t index, std::size_t longest);

/// ` in scope "/a/b"`, or nothing for `no_scope`.
std::string in_scope_text(const trace& trace, std::uint32_t index, std::size_t longest);

/// Every scope, by falling live peak and then in order of appearance, so a parent is before its children.
std::vector<std::uint32_t> scopes_by_peak(const trace& trace);

struct scope_listing {
  std::vector<std::vector<std::string>> rows;  ///< The first is the heading. Each begins with the scope.
  std::string rest;                            ///< A sentence about the scopes left out, if any are.
};

scope_listing list_scopes(const trace& trace, std::size_t most_scopes, std::size_t longest_label);

}  // namespace cupool::replay
