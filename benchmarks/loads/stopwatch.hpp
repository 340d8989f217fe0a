#pragma once

#include "load.hpp"

namespace cupool::loads {

class stopwatch {
 public:
  [[nodiscard]] milliseconds elapsed() const { return std::chrono::steady_clock::now() - start_; }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace cupool::loads
