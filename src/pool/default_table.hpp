// Which pool is the default of each kind for each device.
#pragma once

#include <algorithm>
#include <array>
#include <cupool/detail/base/spin_lock.hpp>
#include <cupool/pools.hpp>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "../base/mutex.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Thread-safe. A reader takes only its own seat's lock, and a writer takes them all.
class default_table {
 public:
  static constexpr const char* process_wide_name = "defaults";

  using key = std::pair<memory_kind, int>;
  /// To a handle of the class for its kind.
  using pointer = std::shared_ptr<memory_pool_base>;

  /// Held while a default pool is made, which can block, and must not hold up the pools that exist.
  mutex creating;

  /// Empty if there is none.
  pool_ref find(key which) CUPOOL_UNANALYSED {
    const std::lock_guard lock{readers_[own_seat()].lock};
    const auto found = entries_.find(which);
    return found != entries_.end() ? ref_of(*found->second.current) : pool_ref{};
  }

  /// The default's handle if that lasts until exit, or null.
  memory_pool_base* find_kept(key which) CUPOOL_UNANALYSED {
    const std::lock_guard lock{readers_[own_seat()].lock};
    const auto found = entries_.find(which);
    return found != entries_.end() && found->second.is_kept ? found->second.current.get() : nullptr;
  }

  /// Makes the handle of a default that exists last until exit.
  memory_pool_base& keep(key which) {
    const std::lock_guard lock{*this};
    entry& found = entries_.at(which);
    if (!found.is_kept) found.kept.push_back(found.current);
    found.is_kept = true;
    return *found.current;
  }

  /// Whatever handle is no longer needed is left in `pool`, to end outside the locks.
  void set(key which, pointer& pool) {
    const std::lock_guard lock{*this};
    entry& found = entries_[which];
    const auto same =
        std::find_if(found.kept.begin(), found.kept.end(), [&](const pointer& p) { return *p == *pool; });
    found.is_kept = same != found.kept.end();
    // If an equal handle is kept, dropping the new one cannot end its pool.
    pool = std::exchange(found.current, found.is_kept ? *same : pool);
  }

  /// For tests, when no other thread uses cupool.
  void clear() { entries_.clear(); }

  // A writer's.
  void lock() noexcept CUPOOL_UNANALYSED {
    for (reader& one : readers_) one.lock.lock();
  }
  void unlock() noexcept CUPOOL_UNANALYSED {
    for (reader& one : readers_) one.lock.unlock();
  }

 private:
  struct alignas(64) reader {
    spin_lock lock;
  };

  struct entry {
    pointer current;
    bool is_kept = false;
    std::vector<pointer> kept;  ///< The program may have references to these.
  };

  std::array<reader, all_seats> readers_;
  std::map<key, entry> entries_;
};

inline default_table& defaults() noexcept { return process_wide<default_table>(); }

}  // namespace detail
CUPOOL_END_NAMESPACE
