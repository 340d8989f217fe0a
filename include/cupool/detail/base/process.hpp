// What all the pools of a process share: whether CUDA may be called, and who watches.
#pragma once

#include <atomic>
#include <cstdint>
#include <cupool/detail/base/process_wide.hpp>
#include <cupool/detail/base/seats.hpp>

CUPOOL_BEGIN_NAMESPACE

struct invalid_free;
struct memory_fault;

namespace detail {

struct allocation_observer;
struct exit_observer;
class scope_table;
struct stream_queries;

struct process_state {
  static constexpr const char* process_wide_name = "process";
  static constexpr unsigned exiting = 1, forked = 2, observed = 4;

  std::atomic<unsigned> mode{0};            ///< One word, so that a hit tests it once.
  const stream_queries* streams = nullptr;  ///< Set before the first pool is made.
  std::atomic<allocation_observer*> observer{nullptr};
  std::atomic<void (*)(const invalid_free&)> invalid_free_handler{nullptr};
  std::atomic<void (*)(const memory_fault&)> memory_fault_handler{nullptr};
  std::atomic<exit_observer*> at_exit{nullptr};
  std::atomic<scope_table*> scopes{nullptr};  ///< Set before the first scope is made.
  std::atomic<std::uint64_t> pools{0};        ///< How many have been made.
  std::atomic<bool> watched{false};           ///< For exit and fork.
  seating seats{[](void* ticket) { process_wide<process_state>().seats.release(ticket); }};
};

CUPOOL_INLINE process_state& process() noexcept { return process_wide<process_state>(); }

CUPOOL_HIDDEN inline thread_local unsigned seat_known_here = all_seats;

/// The calling thread's.
CUPOOL_INLINE unsigned own_seat() noexcept {
  const unsigned known = seat_known_here;
  return CUPOOL_LIKELY(known != all_seats) ? known : seat_known_here = process().seats.claim();
}

/// False once exit has begun, when even an event query can crash, and in a forked child.
inline bool driver_usable() noexcept {
  return (process().mode.load(std::memory_order_relaxed) & ~process_state::observed) == 0;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
