// Keeps some driver calls apart from the captures that cupool is told of.
//
// The driver does not list the open captures. A call that covers a whole context invalidates them all, and a
// call on a stream can crash while another thread begins or ends a capture there.
#pragma once

#include <atomic>
#include <cupool/detail/base/process_wide.hpp>

#include "load.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

struct capture_gate {
  static constexpr const char* process_wide_name = "capture gate";

  std::atomic<int> captures{0};
  std::atomic<int> passes{0};
};

/// While this lives and is true, no announced capture is open, and none begins. Taking one never blocks.
class between_captures {
 public:
  between_captures() noexcept {
    if (gate_.captures != 0) return;
    ++gate_.passes;
    granted_ = gate_.captures == 0;
    if (!granted_) --gate_.passes;
  }
  between_captures(const between_captures&) = delete;
  between_captures& operator=(const between_captures&) = delete;
  ~between_captures() {
    if (granted_) --gate_.passes;
  }

  explicit operator bool() const noexcept { return granted_; }

 private:
  capture_gate& gate_ = process_wide<capture_gate>();
  bool granted_ = false;
};

/// Lives from before a capture begins until after it has ended. Making one waits for every
/// `between_captures`, so its thread must have none.
class announced_capture {
 public:
  announced_capture() CUPOOL_UNLOCKED {
    ++gate_.captures;
    while (gate_.passes != 0) pause_for_gpu();
  }
  announced_capture(const announced_capture&) = delete;
  announced_capture& operator=(const announced_capture&) = delete;
  ~announced_capture() { --gate_.captures; }

 private:
  capture_gate& gate_ = process_wide<capture_gate>();
};

}  // namespace detail
CUPOOL_END_NAMESPACE
