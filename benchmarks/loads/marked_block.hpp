#pragma once

#include <atomic>

#include "kernels.hpp"

namespace cupool::loads {

/// A block that one kernel marks after its allocation, and another checks before its free. So an allocator
/// that gives its memory to another block too early fails `require_intact_marks`.
class marked_block {
 public:
  marked_block(provider& memory, cudaStream_t stream, std::size_t bytes)
      : memory_{memory}, stream_{stream}, bytes_{bytes}, data_{memory.allocate(stream, bytes)} {
    write_marks(stream_, data_, bytes_, mark_);
  }
  marked_block(const marked_block&) = delete;
  marked_block& operator=(const marked_block&) = delete;
  ~marked_block() {
    check_marks(stream_, data_, bytes_, mark_);
    memory_.deallocate(stream_, data_, bytes_);
  }

  /// It will be checked and freed on `next`, which the caller has ordered after the marking.
  void hand_to(cudaStream_t next) noexcept { stream_ = next; }

 private:
  static inline std::atomic<unsigned> last_mark_{0};

  provider& memory_;
  cudaStream_t stream_;
  std::size_t bytes_;
  void* data_;
  unsigned mark_ = ++last_mark_;
};

}  // namespace cupool::loads
