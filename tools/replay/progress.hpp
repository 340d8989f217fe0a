// Progress on standard error, for work that takes more than a second.
#pragma once

#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <string>

#include "text.hpp"

namespace cupool::replay {

/// Rewrites one line on a terminal, and adds a line now and then to a log.
class progress {
 public:
  explicit progress(bool quiet) : quiet_(quiet) {}
  progress(const progress&) = delete;
  progress& operator=(const progress&) = delete;
  ~progress() {
    if (shown_ && terminal_) std::fputs("\r\033[K", stderr);
  }

  /// `part` is from 0 to 1, or negative if unknown.
  void update(const std::string& stage, std::size_t events, double part) {
    const auto now = std::chrono::steady_clock::now();
    if (quiet_ || now < due_) return;
    due_ = now + std::chrono::milliseconds{terminal_ ? 200 : 3000};
    shown_ = true;
    const std::string percent = part < 0 ? "" : " (" + fixed(part * 100, 0) + "%)";
    std::fprintf(stderr, terminal_ ? "\r%s: %s%s\033[K" : "%s: %s%s\n", stage.c_str(),
                 count_text(events, "event").c_str(), percent.c_str());
  }

 private:
  std::chrono::steady_clock::time_point due_ = std::chrono::steady_clock::now() + std::chrono::seconds{1};
  bool quiet_;
  bool terminal_ = ::isatty(STDERR_FILENO) != 0;
  bool shown_ = false;
};

}  // namespace cupool::replay
