// What the devices of one engine share.
#pragma once

#include <atomic>

#include "streams.hpp"
#include "workspaces.hpp"

namespace cupool::python {

/// Thread-safe, once `calls` is set.
class engine_state {
 public:
  primary_contexts contexts;
  /// CuPy's regions need none of PyTorch.
  torch_calls calls{[] { return false; }, [](int) { return std::optional<torch_stream>{}; }};
  workspace_sites workspaces;
  std::atomic<bool> registers{false};  ///< NCCL may register all device memory.
  std::atomic<bool> fixes_graphs{false};

  /// Runs `wait` unless a capture is open, and says whether it did. It may take only the pools' own locks.
  template <class Wait>
  bool unless_capturing(int device, Wait wait) {
    // An extension can capture without PyTorch's graph class.
    const std::optional<torch_stream> current = calls.current_stream(device);
    if (current && current->lasts && stream_scope{contexts, *current}.may_capture()) return false;
    const detail::between_captures pass;
    return pass && (wait(), true);
  }
};

}  // namespace cupool::python
