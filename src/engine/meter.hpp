// Keeping the live bytes within the limit while the heaps have more than that.
//
// As a rule they have not, so a hit need not count. They do once the limit is lowered, or once a request has
// taken the margin in place of memory that has not finished. The pool is then *metered*: every allocation
// takes its size from the *headroom*. Frees do not add to that. Whoever finds too little counts the live
// bytes, in a miss, and renews it.
#pragma once

#include "core/commons.hpp"
#include "core/time_credit.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class live_meter {
 public:
  explicit live_meter(cache_core& cache) noexcept : cache_{cache} {}

  /// Counts a request while it searches, which can release the mutex. False if the limit has no room for it.
  class admission {
   public:
    admission(live_meter& meter, std::size_t size) noexcept CUPOOL_LOCKED
        : meter_{meter},
          size_{meter.admits(size) ? size : 0} {
      meter.searching_ += size_;
    }
    admission(const admission&) = delete;
    admission& operator=(const admission&) = delete;
    ~admission() CUPOOL_UNANALYSED { meter_.searching_ -= size_; }

    explicit operator bool() const noexcept { return size_ != 0; }
    /// The request has its memory.
    void make_live() const noexcept { meter_.cache_.gauge.add(own_seat(), size_); }

   private:
    live_meter& meter_;
    const std::size_t size_;
  };

  /// While this lives, the pool is metered, and can grow by its margin.
  class open_margin {
   public:
    explicit open_margin(live_meter& meter) noexcept CUPOOL_LOCKED : meter_{meter} {
      meter.start();
      ++meter.cache_.store.margin_users;
    }
    open_margin(const open_margin&) = delete;
    open_margin& operator=(const open_margin&) = delete;
    ~open_margin() CUPOOL_UNANALYSED {
      --meter_.cache_.store.margin_users;
      meter_.stop_if_within_limit();
    }

   private:
    live_meter& meter_;
  };

  [[nodiscard]] bool admits(std::size_t size) noexcept CUPOOL_LOCKED {
    live_gauge& gauge = cache_.gauge;
    if (!gauge.is_metered() || gauge.take_headroom(size)) return true;
    stop_hits();
    const std::size_t live = saturating_minus(gauge.total(), cache_.store.host_bytes());
    const std::size_t left = saturating_minus(cache_.store.limit(), live + cache_.store.charged + searching_);
    gauge.set_headroom(std::min(size <= left ? left - size : left, most_headroom));
    return size <= left;
  }

  /// Also for a limit that is about to change.
  void start() noexcept CUPOOL_LOCKED {
    cache_.gauge.set_metered(true);
    stop_hits();
  }

  void stop_if_within_limit() noexcept CUPOOL_LOCKED {
    if (cache_.gauge.is_metered() && cache_.store.margin_users == 0 &&
        bytes_outside_commons(cache_) <= cache_.store.limit())
      cache_.gauge.set_metered(false);
  }

  /// What the pool may spend on getting back within its limit.
  time_credit credit CUPOOL_POOL_GUARDED{first_credit, first_credit};

 private:
  /// Afterwards, the gauge has every block that has been taken, and no hit takes another.
  void stop_hits() noexcept CUPOOL_LOCKED {
    cache_.gauge.set_headroom(0);
    for (stream_heap& item : cache_.heaps.all()) {
      const hit_lock lock{item};
      item.headroom = 0;
    }
  }

  cache_core& cache_;
  std::size_t searching_ CUPOOL_POOL_GUARDED = 0;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
