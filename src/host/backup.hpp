// The host memory that has the contents of sleeping pages.
//
// It is not pinned unless it is kept for the next sleep. On driver 580, unpinning takes as long as the copy,
// waits for the device, and holds up other threads' calls. So it can be neither overlapped nor left to the
// background.
#pragma once

#include <deque>

#include "crew.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// One range of offsets, over several mappings. Only the copies are thread-safe.
class backup_store {
 public:
  /// What `reserve` would take from the system.
  [[nodiscard]] std::size_t lacking_for(std::size_t bytes) const noexcept {
    return saturating_minus(used_ + bytes, size());
  }

  /// Throws `std::bad_alloc` if the kernel refuses. The memory gets its pages when it is written.
  void reserve(int device, std::size_t bytes) CUPOOL_UNLOCKED {
    while (lacking_for(bytes) != 0)
      parts_.emplace_back(size(), device, std::min(lacking_for(bytes), largest_part));
  }

  /// Of what was reserved. Gives its offset.
  std::size_t take(std::size_t bytes) noexcept { return std::exchange(used_, used_ + bytes); }

  [[nodiscard]] bool is_pinned() const {
    return std::all_of(parts_.begin(), parts_.end(), [](const part& one) { return one.memory.is_pinned(); });
  }

  void save(courier& by, extent from, std::size_t offset) const CUPOOL_UNLOCKED {
    for_each_part(from, offset, [&](const host_block& in, std::uintptr_t host, extent device) {
      in.is_pinned() ? by.copy_pinned(host, device.base, device.size)
                     : by.copy_to_host(host, device.base, device.size);
    });
  }

  void restore(courier& by, extent to, std::size_t offset) const CUPOOL_UNLOCKED {
    for_each_part(to, offset, [&](const host_block& in, std::uintptr_t host, extent device) {
      in.is_pinned() ? by.copy_pinned(device.base, host, device.size)
                     : by.copy_to_device(device.base, host, device.size);
    });
  }

  /// Forgets its contents. What it keeps is pinned, since that then pays.
  void empty(backups wanted) noexcept CUPOOL_UNLOCKED {
    used_ = 0;
    try {
      wanted == backups::keep ? pin() : clear_in_parallel();
    } catch (...) {  // NOLINT(bugprone-empty-catch): both are only for speed.
    }
    if (wanted == backups::release) parts_.clear();
  }

  /// Gives back what was reserved since it had `earlier` bytes, and never taken.
  void shrink_to(std::size_t earlier) noexcept CUPOOL_UNLOCKED {
    while (size() > std::max(earlier, used_)) parts_.pop_back();
  }

  [[nodiscard]] std::size_t size() const noexcept { return parts_.empty() ? 0 : parts_.back().end(); }

 private:
  /// Other threads' driver calls wait while one is pinned or unpinned.
  static constexpr std::size_t largest_part = 256 * mebibyte;

  struct part {
    part(std::size_t start, int device, std::size_t bytes) : offset{start}, memory{device, bytes} {}
    [[nodiscard]] std::size_t end() const noexcept { return offset + memory.span().size; }

    std::size_t offset;
    host_block memory;
  };

  template <class Copy>
  void for_each_part(extent device, std::size_t offset, Copy copy) const {
    auto in = std::partition_point(parts_.begin(), parts_.end(),
                                   [&](const part& one) { return one.end() <= offset; });
    for (std::size_t done = 0; done < device.size; ++in) {
      const std::size_t bytes = std::min(device.size - done, in->end() - (offset + done));
      copy(in->memory, in->memory.span().base + (offset + done - in->offset),
           extent{device.base + done, bytes});
      done += bytes;
    }
  }

  void pin() {
    for (part& one : parts_) one.memory.try_pin();
  }

  /// Unmapping would free the pages on one thread.
  void clear_in_parallel() const {
    std::atomic<std::size_t> next{0};
    run_together(std::min(crew_size_for(size()), parts_.size()), [&](std::size_t /*member*/) {
      for (std::size_t number = 0; (number = next++) < parts_.size();) {
        if (!parts_[number].memory.is_pinned()) forget_residence(parts_[number].memory.span());
      }
    });
  }

  std::deque<part> parts_;
  std::size_t used_ = 0;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
