// The faults that are no bug of the user's program. Check the names here against each new PyTorch.
#pragma once

#include <algorithm>
#include <src/checks/checker.hpp>
#include <string_view>

#include "blocking.hpp"

namespace cupool::python {

class expected_faults {
 public:
  /// Of the blocks that the program can still reach when its interpreter begins to end.
  void note_reachable(std::vector<std::uintptr_t> addresses) noexcept { reachable_ = std::move(addresses); }

  [[nodiscard]] bool covers(const memory_fault& fault) const {
    const auto comes_from = [&](std::string_view name) {
      const auto has_name = [&](const std::string& frame) { return frame.find(name) != std::string::npos; };
      return std::any_of(fault.allocation_stack.begin(), fault.allocation_stack.end(), has_name);
    };
    // When it splits its keys, that kernel writes up to 15 log-sums too many, into PyTorch's padding.
    if (fault.kind == fault_kind::write_past_end)
      return fault.offset == static_cast<std::ptrdiff_t>(fault.bytes) && fault.bytes % 64 != 0 &&
             comes_from("at::native::_flash_attention_forward");
    if (fault.kind != fault_kind::leak) return false;
    // PyTorch keeps cuBLAS's workspaces for good, and Numba puts its last frees off.
    if (comes_from("CUDABlas") || comes_from("cupool/numba.py")) return true;
    return !comes_from("raw_alloc") && has_left_some_objects();
  }

 private:
  /// Any other block may then be held by one of those, as an autograd graph holds tensors.
  [[nodiscard]] bool has_left_some_objects() const noexcept {
    return std::any_of(reachable_.begin(), reachable_.end(),
                       [](std::uintptr_t address) { return detail::awaits_its_free(pointer_to(address)); });
  }

  std::vector<std::uintptr_t> reachable_;
};

}  // namespace cupool::python
