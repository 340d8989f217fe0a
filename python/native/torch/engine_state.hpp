// What the devices of one engine share. A wait for one device can invalidate a capture on any, so this also
// keeps the two apart.
#pragma once

#include <atomic>

#include "streams.hpp"

namespace cupool::python {

/// Thread-safe, once `calls` is set.
class engine_state {
 public:
  primary_contexts contexts;
  torch_calls calls;
  std::atomic<bool> registers{false};  ///< NCCL may register all device memory.

  /// For a device that had none. Returns once no wait is under way.
  void note_capture() {
    const std::lock_guard lock{waiting_};
    ++capturing_devices_;
  }
  void note_end_of_captures() noexcept { --capturing_devices_; }

  /// Runs `wait` unless a capture is open, and says whether it did. It may take only the pools' own locks.
  template <class Wait>
  bool unless_capturing(int device, Wait wait) {
    // An extension can capture without PyTorch's graph class.
    const std::optional<torch_stream> current = calls.current_stream(device);
    if (current && current->lasts && stream_scope{contexts, *current}.may_capture()) return false;
    const std::lock_guard lock{waiting_};
    return capturing_devices_ == 0 && (wait(), true);
  }

 private:
  std::mutex waiting_;
  std::atomic<int> capturing_devices_{0};
};

}  // namespace cupool::python
