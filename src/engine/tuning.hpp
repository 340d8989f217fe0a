// Every number that shapes the cache's policy. None of them is needed for safety.
//
// A number that only sizes one data structure stands beside that structure.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cupool/detail/base/sizes.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

// The budget: all that the heaps together may keep from the source, and from each other. The source follows
// the program's events and can remap what it has, so it makes better use of free memory than any cache.

/// Enough for a few streams to cache blocks of a few mebibytes, whatever the pool's size.
inline constexpr std::size_t base_budget = 64 * mebibyte;
/// It grows with the threads, up to twice that, since they wait for each other in the driver.
inline constexpr std::size_t threads_to_double_budget = 8;

/// The budget grows by this part of the pool's peak. A cached block also keeps the source from joining the
/// free memory around it: at twice this budget, a training job reserves a tenth more.
inline constexpr std::size_t budgets_in_peak = 32;
/// It is at most this part of `max_pool_size`, since a gap that is made now cannot be closed when the pool is
/// full.
inline constexpr std::size_t budgets_in_capacity = 32;
/// The same for `release_threshold`.
inline constexpr std::size_t budgets_in_threshold = 2;
/// A heap leaves this part of what the others have not claimed, or not got as allowances. So a newcomer finds
/// some, even among dead streams.
inline constexpr std::size_t newcomers_divisor = 8;
/// Any heap may keep two of the smallest segments.
inline constexpr std::size_t least_share = 64 * kibibyte;
/// In a shareable pool, exported segments can fill the budget and still not go back.
inline constexpr std::size_t least_shareable_share = 5 * mebibyte;
/// A heap that has too much returns this part more than it must, so that its next frees are hits.
inline constexpr std::size_t headroom_divisor = 8;
/// Looking for unused claims disturbs other threads, so only one in so many frees that run short does.
inline constexpr std::uint64_t shortages_between_squeezes = 16;

// Allowances. A fence costs more than a whole hit, but memory that was freed without one is out of other
// streams' reach if the stream is then destroyed.

/// A stream fences this many frees before it gets an allowance or a batch, so that a short-lived one leaves
/// nothing unfenced.
inline constexpr int frees_to_earn_trust = 64;

/// That number doubles with every so many heaps that have an allowance, or a batch.
inline constexpr std::size_t crowd_of_allowances = 48, crowd_of_batches = 8;
/// An allowance is what the heap was seen to need, and this part more.
inline constexpr std::size_t allowance_margin_divisor = 4;

// Batches: frees of other heaps' small blocks that share a fence.

/// The next one is fenced. That fence, and the miss that takes the blocks back, then add little to each free.
inline constexpr std::size_t most_frees_in_batch = 63;
/// The segments that have a block in any batch add up to at most this part of the budget.
inline constexpr std::size_t batches_divisor = 4;

// Context fences. Each can invalidate a capture that was not announced.

/// For less memory than this, the pool grows instead.
inline constexpr std::size_t least_for_context_fence = 16 * mebibyte;
/// Old addresses cost no memory, but keep blocks from growing into holes. They may be this part of the pool.
inline constexpr std::size_t loose_aliases_divisor = 4;

// The size of a new segment.

/// A stream that needs little takes little, since there may be thousands.
inline constexpr std::size_t smallest_segment = 32 * kibibyte;
/// One live block keeps its whole segment from the source, so a segment is at most this large,
inline constexpr std::size_t largest_small_segment = 2 * mebibyte;
/// and has room for at most this many of the block that it is made for.
inline constexpr std::size_t most_blocks_in_segment = 64;
/// Below those limits, a heap grows by this part of what it has.
inline constexpr std::size_t growth_divisor = 2;
/// Padding stops at this part of the room that `max_pool_size` leaves, so that several streams fit in it.
inline constexpr std::size_t segments_in_room = 16;

/// A graph cannot return what it has outgrown. So a lane pads a large request to the size of its idle
/// segments, up to this many halves of the request: room for a growing buffer and its next copy.
inline constexpr std::size_t lane_growth_halves = 5;
/// Of a shareable pool. Half of what sharing accepts, since importing several gibibytes can crash the driver.
inline constexpr std::size_t largest_shared_segment = 2048 * mebibyte;

// Looking in other heaps.

/// Bounds the fences that a miss asks about. The heaps that wait for any take turns.
inline constexpr std::size_t polls_per_miss = 64;
/// Bounds the search of one donor.
inline constexpr std::size_t segments_tried_per_donor = 8;
/// A graph keeps what it adopts, so that is at most this many times what it would grow by.
inline constexpr std::size_t largest_adoption_factor = 2;
/// Bounds the host memory, at about 20 KiB a heap. Beyond it, the least recently used heap is retired.
inline constexpr std::size_t most_stream_heaps = 1024;

// Runs.

/// A new page, or a plain allocation for a small request, is this part of what came before it.
inline constexpr std::size_t steps_in_growth = 8;

/// A page that is partly live can neither move nor go. So it is at most this part of a limit or a threshold,
inline constexpr std::size_t pages_in_capacity = 32;

/// and at most as large as the driver's own chunks.
inline constexpr std::size_t largest_page = 32 * mebibyte;

/// Below this size, a pool gets pages of half that if it has room for more than `few_blocks` of its largest
/// block.
inline constexpr std::size_t modest_pool = 4096 * mebibyte, few_blocks = 5;

/// While a pool has time to spare, a page is about this part of its live peak, or as large as a medium block.
inline constexpr std::size_t fine_pages_in_peak = 256;

/// A block that is this large gets the largest pages in a pool that other processes import, page by page.
inline constexpr std::size_t large_shared_block = 512 * mebibyte;

/// A pool that was trimmed twice in this time gives its largest blocks pages of this size.
inline constexpr std::chrono::seconds two_frequent_trims{2};
inline constexpr std::size_t passing_page = 128 * mebibyte;

/// A pool may spend this part of its time on moves and sweeps, and as much on tokens.
inline constexpr int time_per_credit = 50;

/// What those take, with their after-effects.
inline constexpr std::chrono::microseconds move_cost{50}, sweep_cost{10}, token_cost{4};

/// A job's moves come in bursts, so it can save up.
inline constexpr std::chrono::milliseconds first_credit{2}, most_credit{50};

/// The slack is 1% of the live peak. With this debt it has risen by `usual_slack`, which still keeps the
/// promise about memory.
inline constexpr std::chrono::milliseconds debt_for_usual_slack{4};
constexpr std::size_t usual_slack(std::size_t peak) noexcept { return peak / 25 + 96 * mebibyte; }

/// At the deepest debt, it has risen by this part of the peak too. Sizes that are drawn at random need that
/// much.
inline constexpr std::size_t peaks_in_deep_slack = 6;

/// After the card has refused a page, the pool moves what it can for this long.
inline constexpr std::chrono::milliseconds full_card_pause{100};

/// A pool stays thrifty for this many misses.
inline constexpr std::uint64_t thrifty_misses = 65536;
/// Its hits then cut only a block that is at most this part larger than they need.
inline constexpr std::uint8_t usual_thrift = 4;

/// Less memory than this is not worth a token.
inline constexpr std::size_t least_for_token = 4 * mebibyte;

/// One fence can pass its memory to this many streams.
inline constexpr std::size_t fan_out = 16;

/// Below this, copying a buffer that grows takes too little memory to be worth the time of moving its pages.
inline constexpr std::size_t least_pages_to_carry = 16 * mebibyte;

/// Padding stops here for a plain allocation, which is enough for several threads to share the pinning.
inline constexpr std::size_t largest_padded_allocation = 64 * mebibyte;

// Joining allocations.

/// A joined allocation has room for about this many of its request, so the rest that they leave is small.
inline constexpr std::size_t blocks_in_join = 12;
/// It is at least this part larger than any of its parts.
inline constexpr std::size_t least_join_gain = 12;
/// A block stays out of an allocation that was made for a request of more than this many times its size.
inline constexpr std::size_t far_larger_request = 4;
/// A hit takes only a block that is at most this part larger than it needs.
inline constexpr std::uint8_t joining_thrift = 64;
/// A pool may have this part more than its live peak, to keep small blocks out of large allocations.
inline constexpr std::size_t spare_parts_of_peak = 16;
/// With less than this part of its peak live, it joins only if it must.
inline constexpr std::size_t filling_parts_of_peak = 16;

// The peak of the live bytes.

/// A pool earns one exact recount among several threads in this time,
inline constexpr std::chrono::milliseconds time_between_recounts{1};
/// and can save up for this many.
inline constexpr int most_saved_recounts = 1024;
/// Without one, a thread may add this part of the live bytes before they are counted again.
inline constexpr std::int64_t unseen_parts_of_peak = 256;

// Waiting. A pause is 50 microseconds, which the kernel stretches to about 100.

/// Other threads go on allocating and freeing, so exhaustion may never find a moment with nothing pending.
inline constexpr int most_exhaustion_rounds = 16;

/// A second, for another process to let go, or another thread to finish its call to the source.
inline constexpr int pauses_for_others = 10000;
/// The driver announces the end of a graph from a thread of its own, a little after it is destroyed.
inline constexpr int pauses_for_graphs = 100;
/// A wait breaks off this often for a full search, since another thread may have freed memory.
inline constexpr int pauses_between_searches = 32;

/// A tenth of a second, for the GPU to finish with pages that exceed a lowered threshold.
inline constexpr int pauses_for_pages = 1000;

/// A free tries each step this often, so that one passing failure does not cost a wait for the device later.
inline constexpr int tries_in_a_free = 2;

// A metered pool.

/// What hits may allocate between two misses of a metered pool, which are its chances to get back within its
/// limit.
inline constexpr std::size_t most_headroom = 128 * mebibyte;

/// A heap takes one of this many parts of the headroom at a time, so that threads rarely write to a common
/// cache line.
inline constexpr std::size_t parts_of_headroom = 16;

}  // namespace detail
CUPOOL_END_NAMESPACE
