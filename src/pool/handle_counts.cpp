// Starting and emptying the shares.

#include <cupool/detail/hit/handle_counts.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

handle_share& handle_counts::start(share& own, handle_share& original) noexcept {
  // In a forked child, the lock may be held for good.
  if (!driver_usable()) return ++original.count, original;
  lock_.lock();
  const bool is_empty = own.count == 0;
  own.count += is_empty ? 2 : 1;
  if (is_empty) own.keeper = &original, ++filled_;
  lock_.unlock();
  return own;
}

handle_counts::new_handle handle_counts::open() noexcept {
  share& own = shares_[own_seat()];
  lock_.lock();
  const bool is_first = filled_ == 0;
  if (own.count++ == 0) ++filled_;
  lock_.unlock();
  return {own, is_first};
}

handle_share* handle_counts::open_if_in_use() noexcept {
  share& own = shares_[own_seat()];
  lock_.lock();
  const bool in_use = filled_ != 0;
  if (in_use && own.count++ == 0) ++filled_;
  lock_.unlock();
  return in_use ? &own : nullptr;
}

bool handle_counts::drop(handle_share& counted) noexcept {
  lock_.lock();
  take_one(counted);
  const bool was_last = filled_ == 0;
  lock_.unlock();
  return was_last;
}

void handle_counts::take_one(handle_share& from) noexcept {
  if (--from.count != 0) return;
  --filled_;
  for (unsigned seat = process().seats.ever_used(); seat-- > 0;) {
    if (shares_[seat].keeper != &from) continue;
    shares_[seat].keeper = nullptr;
    take_one(shares_[seat]);
  }
}

}  // namespace detail
CUPOOL_END_NAMESPACE
