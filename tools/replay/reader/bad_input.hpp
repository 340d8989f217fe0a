#pragma once

#include <stdexcept>

namespace cupool::replay {

/// A fault in the input. `read_trace` adds the file and the line.
class bad_input : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace cupool::replay
