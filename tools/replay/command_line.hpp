// The command line of cupool-replay.
#pragma once

#include <stdexcept>
#include <string>
#include <variant>

#include "options.hpp"

namespace cupool::replay {

class usage_error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// What to replay or, for --help and --version, the text to print. Throws `usage_error`.
std::variant<options, std::string> parse_command_line(int argc, char** argv);

}  // namespace cupool::replay
