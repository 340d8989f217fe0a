// Waiting for a whole context as `cudaFree` does.
//
// Unlike a synchronise, that leaves other threads' captures intact, and holds up their calls. On driver 580,
// even the smallest free waits for all work: that of green contexts, destroyed streams and host functions
// too. A GPU test pins this.
#pragma once

#include <algorithm>
#include <cupool/detail/base/process.hpp>
#include <vector>

#include "../base/mutex.hpp"
#include "../base/surroundings.hpp"
#include "plain_calls.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// One small allocation in each context that was waited for. The driver cuts the next from the same page, so
/// that the wait takes 5 microseconds and not 100.
struct kept_pages {
  static constexpr const char* process_wide_name = "kept pages";

  mutex lock;
  std::vector<std::pair<context_ref, std::uintptr_t>> allocations CUPOOL_GUARDED_BY(lock);

  void keep_one_in(context_ref current) CUPOOL_UNLOCKED {
    const mutex_lock held{lock};
    const auto is_there = [&](const auto& entry) { return entry.first.id == current.id; };
    if (std::any_of(allocations.begin(), allocations.end(), is_there)) return;
    const auto is_gone = [](const auto& entry) { return entry.first.destroyed(); };
    allocations.erase(std::remove_if(allocations.begin(), allocations.end(), is_gone), allocations.end());
    allocations.reserve(allocations.size() + 1);
    if (const std::uintptr_t base = allocate_on_device(1)) allocations.emplace_back(current, base);
  }

  /// For tests.
  void clear() CUPOOL_UNLOCKED {
    const mutex_lock held{lock};
    for (const auto& [context, base] : std::exchange(allocations, {})) {
      if (context.destroyed()) continue;
      const context_scope scope{context.handle};
      try_free_on_device(base);
    }
  }
};

inline void wait_as_a_free_does(CUcontext context) CUPOOL_UNLOCKED {
  const context_scope scope{context};
  // That tool would report a leak, and does not take a free for a wait.
  if (under_compute_sanitizer()) return synchronize_context();
  process_wide<kept_pages>().keep_one_in(current_context());
  const std::uintptr_t decoy = allocate_on_device(1);
  if (decoy == 0) return synchronize_context();
  if (!try_free_on_device(decoy)) driver().device_free.or_throw(decoy);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
