// The user's out-of-memory handler.
#pragma once

#include <algorithm>
#include <memory>
#include <thread>
#include <vector>

#include "../base/mutex.hpp"
#include "terms.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Thread-safe.
class handler_slot {
 public:
  void set(out_of_memory_handler handler) {
    std::shared_ptr<const out_of_memory_handler> shared;  // Lets the old one die outside the mutex.
    if (handler) shared = std::make_shared<out_of_memory_handler>(std::move(handler));
    const mutex_lock lock{mutex_};
    handler_.swap(shared);
  }

  /// Whether the handler wants another try. Its own allocations from this pool fail without calling it again;
  /// other pools call theirs.
  bool ask_for_room(const out_of_memory& error) CUPOOL_UNLOCKED {
    const std::thread::id self = std::this_thread::get_id();
    std::shared_ptr<const out_of_memory_handler> handler;
    {
      const mutex_lock lock{mutex_};
      if (handler_ == nullptr || std::count(inside_.begin(), inside_.end(), self) != 0) return false;
      inside_.push_back(self);
      handler = handler_;
    }
    const auto leave = [self](handler_slot* left) {
      const mutex_lock lock{left->mutex_};
      left->inside_.erase(std::find(left->inside_.begin(), left->inside_.end(), self));
    };
    const std::unique_ptr<handler_slot, decltype(leave)> on_exit{this, leave};
    return (*handler)(error);
  }

 private:
  mutex mutex_;
  std::shared_ptr<const out_of_memory_handler> handler_ CUPOOL_GUARDED_BY(mutex_);
  std::vector<std::thread::id> inside_ CUPOOL_GUARDED_BY(mutex_);
};

}  // namespace detail
CUPOOL_END_NAMESPACE
