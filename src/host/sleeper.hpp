// Pages that sleep and wake together. They stay in their maps, so nothing else need know: a sleeping page can
// be unmapped like any other.
//
// Frees and trims go on as ever, and only the pool's front refuses requests. To other processes a woken page
// is a new one, and the old one's grants are recalled like those of any released page.
//
// A page loses its memory only once its backup is complete, and its backup only once all pages are awake.
// test/core/host_memory.cpp checks that.
#pragma once

#include <list>

#include "../backing/page_exchange.hpp"
#include "backup.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Only `is_asleep` and `keeps_contents` are thread-safe.
class sleeper {
 public:
  explicit sleeper(std::vector<page_map*> maps) noexcept : maps_{std::move(maps)} {}

  [[nodiscard]] bool is_asleep() const noexcept { return is_asleep_; }
  [[nodiscard]] bool keeps_contents() const noexcept { return is_asleep_ && has_backup_; }

 private:
  friend class sleeper_group;

  const std::vector<page_map*> maps_;
  backup_store backup_;
  std::atomic<bool> is_asleep_{false}, has_backup_{false};
};

/// Who sleeps or wakes in one call.
struct sleepers {
  bool has_pool = true;
  /// Pages beside the pool's, on its device. Their owner keeps them from growing meanwhile.
  std::vector<sleeper*> others{};
};

/// Holds the maps of several sleepers on one device, for one sleep or wake of them all. Needs that device's
/// context. If the driver fails on the way, they count as asleep, have lost nothing, and either call can
/// follow.
class sleeper_group {
 public:
  sleeper_group(int device, const std::vector<sleeper*>& members) CUPOOL_UNLOCKED : device_{device},
                                                                                    members_{members} {
    for (sleeper* member : members) {
      for (page_map* map : member->maps_) {
        for (const page_exchange::item& one : exchanges_.emplace_back(*map).items()) {
          if (one.slot.is_asleep || !one.slot.memory->is_on_host) pages_.push_back({member, &one});
        }
      }
    }
  }

  sleeper_group(const sleeper_group&) = delete;
  sleeper_group& operator=(const sleeper_group&) = delete;
  ~sleeper_group() {
    for (const held_page& one : pages_) {
      if (one.slot().memory) one.slot().memory->unseal();
    }
  }

  /// Keeps other processes from the pages for as long as this lives. False if one has any.
  [[nodiscard]] bool try_seal() const noexcept {
    return std::all_of(pages_.begin(), pages_.end(), [](const held_page& one) {
      return !one.slot().memory || one.slot().memory->try_seal();
    });
  }

  /// The device memory that a wake would create.
  [[nodiscard]] std::size_t missing_bytes() const noexcept {
    return bytes_of([](const held_page& one) { return !one.slot().memory; });
  }

  /// No work may use their pages.
  void sleep(contents what) CUPOOL_UNLOCKED {
    const auto is_saved = [&](const held_page& one) {
      return what == contents::keep && !one.slot().is_asleep;
    };
    if (what == contents::keep) reserve_backups();
    std::vector<std::size_t> offsets;
    offsets.reserve(pages_.size());
    for (const held_page& one : pages_)
      offsets.push_back(is_saved(one) ? one.owner->backup_.take(one.slot().size) : 0);
    for (sleeper* member : members_) {
      if (!member->is_asleep_) member->has_backup_ = what == contents::keep;
      member->is_asleep_ = true;
    }
    run_crew(device_, cargo_of(is_saved), [&](std::size_t number, courier& by) {
      const held_page& one = pages_[number];
      if (is_saved(one)) {
        one.owner->backup_.save(by, one.span(), offsets[number]);
        one.slot().backup = offsets[number];
      }
      one.slot().is_asleep = true;
      one.item->evict();
    });
  }

  /// False if the device has no room. They are then asleep as before.
  bool try_wake(backups afterwards) CUPOOL_UNLOCKED {
    try {
      run_crew(device_, cargo_of([](const held_page& one) { return one.slot().backup.has_value(); }),
               [&](std::size_t number, courier& by) {
                 const held_page& one = pages_[number];
                 if (!one.slot().is_asleep) return;
                 one.item->install();
                 if (const std::optional<std::size_t> offset = one.slot().backup)
                   one.owner->backup_.restore(by, one.span(), *offset);
               });
    } catch (const cuda_error& error) {
      if (error.code() != cudaErrorMemoryAllocation) throw;
      for (const held_page& one : pages_) {
        if (one.slot().is_asleep) one.item->evict();
      }
      return false;
    }
    for (const held_page& one : pages_) {
      one.slot().is_asleep = false;
      one.slot().backup.reset();
    }
    for (sleeper* member : members_) {
      member->is_asleep_ = false;
      member->backup_.empty(afterwards);
    }
    return true;
  }

 private:
  struct held_page {
    sleeper* owner;
    const page_exchange::item* item;

    [[nodiscard]] page_slot& slot() const noexcept { return item->slot; }
    [[nodiscard]] extent span() const noexcept { return {item->address(), item->slot.size}; }
  };

  template <class Counts>
  [[nodiscard]] std::size_t bytes_of(Counts counts) const {
    std::size_t bytes = 0;
    for (const held_page& one : pages_) bytes += counts(one) ? one.slot().size : 0;
    return bytes;
  }

  template <class IsCopied>
  [[nodiscard]] cargo cargo_of(IsCopied is_copied) const {
    const std::size_t bytes = bytes_of(is_copied);
    const auto is_pinned = [](const sleeper* member) { return member->backup_.is_pinned(); };
    return {pages_.size(), bytes, bytes != 0 && !std::all_of(members_.begin(), members_.end(), is_pinned)};
  }

  [[nodiscard]] std::size_t awake_bytes_of(const sleeper* member) const {
    return bytes_of([&](const held_page& one) { return one.owner == member && !one.slot().is_asleep; });
  }

  /// For all of them or none.
  void reserve_backups() CUPOOL_UNLOCKED {
    std::size_t lacking = 0;
    std::vector<std::size_t> before;
    before.reserve(members_.size());
    for (const sleeper* member : members_) {
      lacking += member->backup_.lacking_for(awake_bytes_of(member));
      before.push_back(member->backup_.size());
    }
    if (lacking == 0) return;
    const auto shortage = [&](std::size_t room) {
      return out_of_memory{
          lacking, full_memory{"sleep", "the host", "Free some host memory, or discard the contents.", room}};
    };
    if (const std::size_t room = host_room(); lacking > room) throw shortage(room);
    try {
      for (sleeper* member : members_) member->backup_.reserve(device_, awake_bytes_of(member));
    } catch (const std::bad_alloc&) {
      std::size_t had = 0;
      for (std::size_t i = 0; i < members_.size(); ++i) {
        had += members_[i]->backup_.size() - before[i];
        members_[i]->backup_.shrink_to(before[i]);
      }
      throw shortage(had);
    }
  }

  const int device_;
  const std::vector<sleeper*>& members_;
  std::list<page_exchange> exchanges_;
  std::vector<held_page> pages_;  ///< All but those of overflow, which take no room on the device.
};

}  // namespace detail
CUPOOL_END_NAMESPACE
