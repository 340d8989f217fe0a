// The memory of one tag on one GPU. Its pages are its own, so that it can sleep apart from the rest.
#pragma once

#include <set>
#include <src/host/sleeper.hpp>

#include "../frameworks/framework_pool.hpp"

namespace cupool::python {

/// A name that lasts as long as the process. Null is for what has no tag.
using region_tag = const std::string*;

/// Which tag a thread's allocations get.
struct tagging {
  region_tag tag = nullptr;
  bool is_paused = false;  ///< For what PyTorch allocates for itself at the start of a capture.
};

inline thread_local tagging own_tagging;

constexpr std::ptrdiff_t signed_size(std::size_t bytes) noexcept {
  return static_cast<std::ptrdiff_t>(bytes);
}

/// An arena with host pages.
struct overflow_holder {
  virtual void add_overflow_to(absent_bytes& sum) const noexcept = 0;
  /// As far as there is room. No work may use its blocks.
  virtual void move_to_device() = 0;

 protected:
  ~overflow_holder() = default;
};

/// Needs the lock of `private_pools`. Only its pages can sleep, and they then take no room in the pool's
/// limit.
class region {
 public:
  const region_tag tag;
  std::set<overflow_holder*> overflow_holders;

  region(framework_pool& pool, region_tag name)
      : tag{name}, pool_{pool}, pages_{make_pages(pool)}, sleeper_{maps()} {
    follow_peers();
  }

  /// Null unless the pool is on pages.
  [[nodiscard]] detail::page_map* pages() const noexcept { return pages_.get(); }
  [[nodiscard]] detail::sleeper& sleeper() noexcept { return sleeper_; }
  [[nodiscard]] bool is_asleep() const noexcept { return sleeper_.is_asleep(); }
  [[nodiscard]] std::size_t page_bytes() const noexcept { return page_bytes_; }
  [[nodiscard]] std::size_t fixed_bytes() const noexcept { return fixed_bytes_; }

  void require_awake() const {
    if (!is_asleep()) return;
    if (tag == nullptr) detail::refuse("allocate", "the pool is asleep: wake it first");
    detail::refuse("allocate", "region \"" + *tag + "\" is asleep: wake it first");
  }

  /// For a new segment. False if the limit has no room.
  [[nodiscard]] bool charge(std::size_t bytes, const segment_label& label) {
    if (!pool_.pool().charge(bytes)) return false;
    (label.fixed ? fixed_bytes_ : page_bytes_) += bytes;
    return true;
  }

  void discharge(std::size_t bytes, const segment_label& label) noexcept {
    (label.fixed ? fixed_bytes_ : page_bytes_) -= bytes;
    label.fixed || has_room_ ? pool_.pool().discharge(bytes)
                             : pool_.books().count_off_device(-signed_size(bytes));
  }

  void count_live(std::ptrdiff_t change) noexcept { live_bytes_ += static_cast<std::size_t>(change); }

  /// Comes before a wake. False if the limit has none.
  [[nodiscard]] bool take_room() {
    if (has_room_) return true;
    if (!pool_.pool().charge(page_bytes_)) return false;
    pool_.books().count_off_device(-signed_size(page_bytes_));
    return has_room_ = true;
  }

  /// Follows a sleep or a wake, whether or not that has worked.
  void give_room_if_asleep() noexcept {
    if (!is_asleep() || !std::exchange(has_room_, false)) return;
    pool_.pool().discharge(page_bytes_);
    pool_.books().count_off_device(signed_size(page_bytes_));
  }

  [[nodiscard]] absent_bytes overflowed() const noexcept {
    absent_bytes sum;
    for (const overflow_holder* holder : overflow_holders) holder->add_overflow_to(sum);
    return sum;
  }

  void add_absent_to(absent_bytes& sum) const noexcept {
    const absent_bytes beyond = overflowed();
    sum.reserved += beyond.reserved + (is_asleep() ? page_bytes_ : 0);
    sum.live += is_asleep() ? live_bytes_ : beyond.live;
    sum.on_host += sleeper_.keeps_contents() ? live_bytes_ : beyond.on_host;
  }

  /// Throws if the driver refuses.
  void open_to(int peer) {
    if (pages_ && !pages_->is_accessible_from(peer))
      pages_->set_access_from(peer, detail::permission::granted);
  }

  /// Opens it to those that reach the cache. Nobody has asked for that, so a refusal is no error.
  void follow_peers() {
    for (int peer = pages_ ? detail::device_count() : 0; peer-- > 0;) {
      try {
        if (pool_.pool().pages()->is_accessible_from(peer)) open_to(peer);
      } catch (const cuda_error&) {  // NOLINT(bugprone-empty-catch)
      }
    }
  }

 private:
  static std::unique_ptr<detail::page_map> make_pages(const framework_pool& pool) {
    const detail::page_map* const of_cache = pool.pool().pages();
    if (of_cache == nullptr) return nullptr;
    const detail::context_scope scope{pool.pool().service().context()};
    const std::size_t total = detail::read_device_memory().total;
    auto made = std::make_unique<detail::page_map>(pool.pool().service(), total,
                                                   detail::round_up(total, detail::zone));
    if (of_cache->is_shareable()) made->make_shareable();
    return made;
  }

  [[nodiscard]] std::vector<detail::page_map*> maps() const {
    return pages_ ? std::vector{pages_.get()} : std::vector<detail::page_map*>{};
  }

  framework_pool& pool_;
  const std::unique_ptr<detail::page_map> pages_;
  detail::sleeper sleeper_;
  std::size_t page_bytes_ = 0, fixed_bytes_ = 0;
  std::size_t live_bytes_ = 0;  ///< On its pages.
  bool has_room_ = true;        ///< Its pages are charged to the pool.
};

}  // namespace cupool::python
