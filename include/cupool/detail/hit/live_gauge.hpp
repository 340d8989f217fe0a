// The peak of a pool's live bytes, without a counter that all threads write to.
//
// Each seat counts what its threads have allocated less what they have freed, and has a mark. The marks add
// up to no more than the peak, so there is no new peak until a count passes its mark. The next free then sums
// all counts, since that is the moment at which a peak ends.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cupool/detail/base/process.hpp>
#include <cupool/detail/heap/block.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Thread-safe, and never blocks. Call `add` after a block is taken, and `remove` before anyone else can take
/// it.
class live_gauge {
 public:
  CUPOOL_INLINE void add(unsigned seat, std::size_t bytes) noexcept {
    const bool passed =
        change(seat, static_cast<std::int64_t>(bytes)) > counts_[seat].mark.load(std::memory_order_relaxed);
    if (CUPOOL_UNLIKELY(passed) && riser_.load(std::memory_order_relaxed) == nobody)
      riser_.store(seat, std::memory_order_relaxed);
  }

  CUPOOL_INLINE void remove(unsigned seat, std::size_t bytes) noexcept {
    if (CUPOOL_UNLIKELY(riser_.load(std::memory_order_relaxed) != nobody)) recount();
    change(seat, -static_cast<std::int64_t>(bytes));
  }

  /// The same for a whole block.
  CUPOOL_INLINE void remove(unsigned seat, const block& item) noexcept {
    remove(seat, item.live_size());
    if (item.tag != block_tag::none) note_tagged_free(item.tag, item.live_size());
  }

  /// While a pool is metered, each allocation must take its size from the headroom. A hit does so under its
  /// heap's lock.
  [[nodiscard]] CUPOOL_INLINE bool is_metered() const noexcept {
    return is_metered_.load(std::memory_order_relaxed);
  }
  void set_metered(bool metered) noexcept { is_metered_.store(metered, std::memory_order_relaxed); }

  /// `own`, if there is one, is the part that a heap has in advance.
  [[nodiscard]] CUPOOL_SLOW_PATH bool take_headroom(std::size_t bytes, std::size_t* own = nullptr) noexcept;
  void set_headroom(std::size_t bytes) noexcept { headroom_.store(bytes, std::memory_order_relaxed); }

  /// As of the last free. The live bytes can have passed it since.
  [[nodiscard]] std::size_t peak() const noexcept { return static_cast<std::size_t>(peak_.load()); }

  /// Roughly, while other threads allocate and free.
  [[nodiscard]] std::size_t total() const noexcept;

  /// Makes the present live bytes the peak.
  void reset() noexcept;

 private:
  static constexpr unsigned nobody = all_seats;

  struct alignas(64) count {
    std::atomic<std::int64_t> live{0};
    std::atomic<std::int64_t> mark{0};
  };

  CUPOOL_INLINE std::int64_t change(unsigned seat, std::int64_t by) noexcept {
    std::atomic<std::int64_t>& live = counts_[seat].live;
    if (CUPOOL_UNLIKELY(seat >= single_seats)) return live.fetch_add(by, std::memory_order_relaxed) + by;
    const std::int64_t now = live.load(std::memory_order_relaxed) + by;
    live.store(now, std::memory_order_relaxed);
    return now;
  }

  CUPOOL_SLOW_PATH void recount() noexcept;
  bool may_disturb_others() noexcept;

  std::array<count, all_seats> counts_;
  std::atomic<unsigned> riser_{nobody};  ///< A seat that has passed its mark.
  std::atomic<bool> is_metered_{false};
  alignas(64) std::atomic<bool> counting_{false};  ///< Guards changes of the marks, and of the rest.
  std::atomic<std::int64_t> peak_{0};
  unsigned last_riser_ = nobody;
  std::chrono::steady_clock::time_point paid_until_;
  alignas(64) std::atomic<std::size_t> headroom_{0};
};

}  // namespace detail
CUPOOL_END_NAMESPACE
