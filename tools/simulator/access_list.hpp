// Which GPUs can reach some memory, and how.
#pragma once

#include <cuda.h>

#include <map>

namespace cupool::simulator {

class access_list {
 public:
  void set(int device, CUmemAccess_flags flags) { flags_[device] = flags; }

  [[nodiscard]] bool was_never_set() const { return flags_.empty(); }
  [[nodiscard]] CUmemAccess_flags of(int device) const {
    return flags_.count(device) != 0 ? flags_.at(device) : CU_MEM_ACCESS_FLAGS_PROT_NONE;
  }

 private:
  std::map<int, CUmemAccess_flags> flags_;
};

}  // namespace cupool::simulator
