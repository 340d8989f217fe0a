// The regions of one GPU, and their sleep, together with the pool's cache.
#pragma once

#include <list>

#include "region.hpp"

namespace cupool::python {

/// With no tags, everything. The null tag stands for the cache, and for the graphs that have no tag.
using tag_choice = std::vector<region_tag>;

/// Needs the lock of `private_pools`, but for `pages_at`.
class regions {
 public:
  explicit regions(framework_pool& pool) : pool_{pool} { named(nullptr); }

  [[nodiscard]] region& untagged() noexcept { return all_.front(); }

  region& named(region_tag tag) {
    const auto found =
        std::find_if(all_.begin(), all_.end(), [&](const region& one) { return one.tag == tag; });
    if (found != all_.end()) return *found;
    std::list<region> made;
    made.emplace_back(pool_, tag);
    const std::lock_guard lock{growing_};
    all_.splice(all_.end(), made);
    return all_.back();
  }

  template <class Visit>
  void for_each(Visit visit) {
    for (region& one : all_) visit(one);
  }

  /// The map that has a page at `address`, or null. Never blocks.
  [[nodiscard]] const detail::page_map* pages_at(std::uintptr_t address) const noexcept {
    const std::lock_guard lock{growing_};
    for (const region& one : all_) {
      if (one.pages() != nullptr && one.pages()->page_at(address).size != 0) return one.pages();
    }
    return nullptr;
  }

  /// Returns the bytes of those tags that cannot sleep.
  std::size_t sleep(const tag_choice& tags, contents what) {
    const turn own_turn{*this, tags};
    pool_.pool().sleep(own_turn.who, what);
    std::size_t awake = own_turn.who.has_pool ? pool_.pool().dedicated_statistics().live_bytes : 0;
    for (const region* one : own_turn.chosen) awake += one->fixed_bytes();
    return awake;
  }

  /// `make_room` gives up what is idle in the pool.
  template <class MakeRoom>
  void wake(const tag_choice& tags, backups afterwards, MakeRoom make_room) {
    if (pool_.pool().pages() == nullptr) return;
    try {
      return wake_at_once(tags, afterwards);
    } catch (const out_of_memory&) {
      make_room();
    }
    wake_at_once(tags, afterwards);
  }

 private:
  /// One sleep or wake. At its end, those that are asleep give their room in the limit to others.
  struct turn {
    std::vector<region*> chosen;
    detail::sleepers who{/*has_pool=*/false};

    turn(regions& from, const tag_choice& tags) {
      for (region& one : from.all_) {
        if (!tags.empty() && std::count(tags.begin(), tags.end(), one.tag) == 0) continue;
        chosen.push_back(&one);
        who.others.push_back(&one.sleeper());
        who.has_pool = who.has_pool || one.tag == nullptr;
      }
    }
    turn(const turn&) = delete;
    turn& operator=(const turn&) = delete;
    ~turn() {
      for (region* one : chosen) one->give_room_if_asleep();
    }
  };

  void wake_at_once(const tag_choice& tags, backups afterwards) {
    const turn own_turn{*this, tags};
    for (region* one : own_turn.chosen) {
      if (!one->take_room()) throw_beyond_limit(one->page_bytes());
    }
    if (own_turn.who.has_pool && pool_.pool().is_asleep()) require_room_for_cache();
    pool_.pool().wake(own_turn.who, afterwards);
    end_overflow(own_turn.chosen);
  }

  void require_room_for_cache() const {
    const std::size_t bytes = pool_.pool().live_bytes_on_device();
    if (bytes > pool_.pool().room()) throw_beyond_limit(bytes);
  }

  void end_overflow(const std::vector<region*>& chosen) {
    const auto has_any = [](const region* one) { return one->overflowed().reserved != 0; };
    if (std::none_of(chosen.begin(), chosen.end(), has_any)) return;
    const detail::between_captures pass;
    if (!pass) return;
    pool_.wait_for_device();
    pool_.pool().trim_to(0);
    for (const region* one : chosen) {
      for (overflow_holder* holder : one->overflow_holders) holder->move_to_device();
    }
    pool_.trim_host_pages();
  }

  [[noreturn]] void throw_beyond_limit(std::size_t bytes) const {
    throw out_of_memory{
        bytes, detail::full_memory{
                   "wake", "the pool's limit",
                   "Nothing is lost: free some memory, empty the cache or raise the limit, and wake again.",
                   pool_.pool().room()}};
  }

  framework_pool& pool_;
  mutable std::mutex growing_;
  std::list<region> all_;  ///< The first has no tag.
};

}  // namespace cupool::python
