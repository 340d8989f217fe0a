// The addresses at which something has changed since a reader last looked.
#pragma once

#include <cupool/detail/base/extent.hpp>
#include <utility>
#include <vector>

namespace cupool::python {

/// Not thread-safe. Once it is full, and at first, everything counts as changed.
class change_log {
 public:
  void note(detail::extent changed) noexcept {
    is_all_ = is_all_ || changes_.size() == changes_.capacity();
    if (!is_all_) changes_.push_back(changed);
  }

  /// They can overlap. The log then has `room` for new ones.
  std::vector<detail::extent> take(std::size_t room) {
    std::vector<detail::extent> taken = is_all_ ? std::vector{detail::extent{0, SIZE_MAX}} : changes_;
    if (room > changes_.capacity()) changes_.reserve(2 * room);
    changes_.clear();
    is_all_ = false;
    return taken;
  }

 private:
  std::vector<detail::extent> changes_;
  bool is_all_ = true;
};

}  // namespace cupool::python
