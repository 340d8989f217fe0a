// Every number that shapes the cache's policy. None of them is needed for safety.
//
// A number that only sizes one data structure stands beside that structure.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cupool/detail/base/sizes.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

// The size of a new segment.

/// A heap grows by at least this part of what it has, so that its misses get rarer while its last segment
/// wastes little.
inline constexpr std::size_t growth_divisor = 16;
/// Rounding up to the GPU's page size lets a segment serve again when the next request is a little larger.
inline constexpr std::size_t segment_step = 2 * mebibyte;
/// Pinned memory is scarce and slow to get, so a large request is padded by at most this part.
inline constexpr std::size_t pinned_padding_divisor = 10;
/// Padding stops at this part of `max_pool_size`, so that several streams fit under it.
inline constexpr std::size_t segments_in_capacity = 16;
/// The same for `release_threshold`.
inline constexpr std::size_t segments_in_threshold = 4;
/// Of a shareable pool. Half of what sharing accepts, since importing several gibibytes can crash the driver.
inline constexpr std::size_t largest_shared_segment = 2048 * mebibyte;
/// After a refusal, the source is asked for this part. On a nearly full machine, going straight to the exact
/// size would make every allocation a miss.
inline constexpr std::size_t retry_divisor = 4;

// Looking in other heaps.

/// Bounds the cost of a miss. The heaps take turns.
inline constexpr std::size_t donors_per_miss = 64;
/// An idle segment is adopted if it is at most this many times what the heap would grow by. A larger one is
/// more use to the request that it was made for.
inline constexpr std::size_t largest_adoption_factor = 2;
/// Small and large segments make way for each other only when each kind has more than the driver reserves at
/// a time, and more than this part of the heap. Otherwise they would take turns, for little gain.
inline constexpr std::size_t kinds_compete_above = 32 * mebibyte;
inline constexpr std::size_t kinds_compete_divisor = 32;
/// Bounds the host memory, at about 20 KiB a heap. Beyond it, the least recently used heap is retired.
inline constexpr std::size_t most_stream_heaps = 1024;

// Allowances. A fence costs more than a whole hit, but memory that was freed without one is out of other
// streams' reach if the stream is then destroyed.

/// A stream fences this many frees first, so that a short-lived one leaves nothing unfenced.
inline constexpr std::uint64_t frees_to_earn_allowance = 64;
/// That number doubles with every so many heaps that have an allowance, since their streams may all be gone.
inline constexpr std::size_t allowances_per_doubling = 16;
/// Keeps the number from overflowing.
inline constexpr std::size_t most_doublings = 32;
/// Two of the smallest segments can be idle below it. It doubles each time that a free passes it.
inline constexpr std::size_t first_allowance = 5 * mebibyte;
/// Five doublings. Work on that much memory takes far longer than a fence.
inline constexpr std::size_t largest_allowance = 160 * mebibyte;
/// No allowance doubles beyond this total.
inline constexpr std::size_t largest_total_allowance = 2048 * mebibyte;
/// One allowance is at most this part of `max_pool_size`, so that exhaustion seldom has to wait for the
/// device.
inline constexpr std::size_t allowances_in_capacity = 8;
/// The same for `release_threshold`.
inline constexpr std::size_t allowances_in_threshold = 2;

// Waiting. A pause is about 50 microseconds.

/// Other threads go on allocating and freeing, so exhaustion may never find a moment with nothing pending.
inline constexpr int most_exhaustion_rounds = 16;
/// From this round on, exhaustion retires the heaps whose streams keep stamping their memory.
inline constexpr int first_round_to_retire = 1;
/// Before this round, it waits for the whole device only if no fence is pending.
inline constexpr int first_round_to_wait_for_device = 2;
/// Dropping a hold can leave a segment idle with a stamp that is still pending, so a trim looks twice.
inline constexpr int trim_rounds = 2;
/// Half a second, for another process to let go, or another thread to finish its call to the source.
inline constexpr int pauses_for_others = 10000;
/// The driver announces the end of a graph from a thread of its own, a little after it is destroyed.
inline constexpr int pauses_for_graphs = 100;
/// During those waits, a full search of the pool is made only this often.
inline constexpr int pauses_between_searches = 16;
/// A wait for fences breaks off this often, since another thread may have freed memory.
inline constexpr int pauses_without_progress = 64;

/// A free tries each step this often, so that one passing failure does not cost a wait for the device later.
inline constexpr int tries_in_a_free = 2;

}  // namespace detail
CUPOOL_END_NAMESPACE
