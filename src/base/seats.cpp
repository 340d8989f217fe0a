// Taking and leaving a seat.

#include <cupool/detail/base/seats.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

seating::seating(void (*leave)(void*)) noexcept : has_key_{pthread_key_create(&key_, leave) == 0} {}

// A ticket is a seat plus one, since null means none.
unsigned seating::claim() noexcept {
  if (void* const ticket = has_key_ ? pthread_getspecific(key_) : nullptr)
    return static_cast<unsigned>(reinterpret_cast<std::uintptr_t>(ticket) - 1);
  std::uint64_t taken = has_key_ ? taken_.load() : UINT64_MAX;
  while (taken != UINT64_MAX && !taken_.compare_exchange_weak(taken, taken | (taken + 1))) continue;
  const unsigned seat =
      taken != UINT64_MAX ? __builtin_ctzll(~taken) : single_seats + sharers_++ % (all_seats - single_seats);
  if (has_key_) pthread_setspecific(key_, reinterpret_cast<void*>(std::uintptr_t{seat} + 1));
  for (unsigned used = ever_used_; used <= seat && !ever_used_.compare_exchange_weak(used, seat + 1);)
    continue;
  return seat;
}

void seating::release(void* ticket) noexcept {
  const std::uintptr_t seat = reinterpret_cast<std::uintptr_t>(ticket) - 1;
  if (seat < single_seats) taken_ &= ~(std::uint64_t{1} << seat);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
