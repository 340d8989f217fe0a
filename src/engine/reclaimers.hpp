// Those outside the cache that keep its memory, and can be asked for it.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "../base/mutex.hpp"
#include "../driver/load.hpp"
#include "terms.hpp"
#include "tuning.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Thread-safe.
class reclaimer_set {
 public:
  void add(std::weak_ptr<reclaimer> added) {
    const mutex_lock lock{mutex_};
    all_.erase(std::remove_if(all_.begin(), all_.end(), [](const auto& entry) { return entry.expired(); }),
               all_.end());
    all_.push_back(std::move(added));
    has_any_ = true;
  }

  /// Says whether more may come back soon.
  bool run(reclaimer::occasion why) CUPOOL_UNLOCKED {
    if (!has_any_.load(std::memory_order_acquire)) return false;
    mutex_lock lock{mutex_};
    const std::vector<std::weak_ptr<reclaimer>> now = all_;
    lock.unlock();
    bool more = false;
    for (const std::weak_ptr<reclaimer>& entry : now) {
      if (const std::shared_ptr<reclaimer> target = entry.lock()) more = target->reclaim(why) || more;
    }
    return more;
  }

  /// Runs them until no more will come back, or for about a second.
  void await(reclaimer::occasion why) CUPOOL_UNLOCKED {
    for (int pauses = 0; run(why) && pauses < pauses_for_others; ++pauses) pause_for_gpu();
  }

 private:
  std::atomic<bool> has_any_{false};
  mutex mutex_;
  std::vector<std::weak_ptr<reclaimer>> all_ CUPOOL_GUARDED_BY(mutex_);
};

}  // namespace detail
CUPOOL_END_NAMESPACE
