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
/// The budget grows by this part of the pool's peak. A cached block also keeps the source from joining the
/// free memory around it: at twice this budget, a training job reserves a quarter more.
inline constexpr std::size_t budgets_in_peak = 32;
/// It is at most this part of `max_pool_size`, since a gap that is made now cannot be closed when the pool is
/// full.
inline constexpr std::size_t budgets_in_capacity = 32;
/// The same for `release_threshold`.
inline constexpr std::size_t budgets_in_threshold = 2;
/// A heap leaves this part of what the others have not claimed, so that a newcomer finds some.
inline constexpr std::size_t newcomers_divisor = 8;
/// Any heap may keep two of the smallest segments.
inline constexpr std::size_t least_share = 64 * kibibyte;
/// In a shareable pool, exported segments can fill the budget and still not go back.
inline constexpr std::size_t least_shareable_share = 5 * mebibyte;
/// A heap that has too much returns this part more than it must, so that its next frees are hits.
inline constexpr std::size_t headroom_divisor = 8;
/// Looking for unused claims disturbs other threads, so only one in so many frees that run short does.
inline constexpr std::uint64_t shortages_between_squeezes = 16;
/// Blocks that wait for another stream can add this part to the budget. So can the gaps between live blocks.
inline constexpr std::size_t overdraft_divisor = 2;

// Allowances. A fence costs more than a whole hit, but memory that was freed without one is out of other
// streams' reach if the stream is then destroyed.

/// A stream fences this many frees first, so that a short-lived one leaves nothing unfenced.
inline constexpr std::uint64_t frees_to_earn_allowance = 64;
/// That number doubles with every so many heaps that have an allowance, since their streams may all be gone.
inline constexpr std::size_t allowances_per_doubling = 48;
/// Keeps the number from overflowing.
inline constexpr std::size_t most_doublings = 32;
/// An allowance is what the heap was seen to need, and this part more.
inline constexpr std::size_t allowance_margin_divisor = 4;
/// This part of the budget is never in allowances, so that dead streams cannot end all caching.
inline constexpr std::size_t fenced_reserve_divisor = 8;

// Batches: frees of other heaps' small blocks that share a fence.

/// A stream fences this many such frees first, so that a short-lived one leaves no batch behind.
inline constexpr std::uint64_t frees_to_earn_batches = 64;
/// That number doubles with every so many heaps that have a batch, since their streams may all be gone.
inline constexpr std::size_t batches_per_doubling = 8;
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
/// The same for the budget, or a segment would go back whenever it became idle.
inline constexpr std::size_t segments_in_budget = 2;
/// A graph cannot return what it has outgrown. So a lane pads a large request to the size of its idle
/// segments, up to this many halves of the request: room for a growing buffer and its next copy.
inline constexpr std::size_t lane_growth_halves = 5;
/// Of a shareable pool. Half of what sharing accepts, since importing several gibibytes can crash the driver.
inline constexpr std::size_t largest_shared_segment = 2048 * mebibyte;
/// After a refusal, the source is asked for this part. On a nearly full machine, going straight to the exact
/// size would make every allocation a miss.
inline constexpr std::size_t retry_divisor = 4;

// Looking in other heaps.

/// Bounds the fences that a miss asks about. The heaps that wait for any take turns.
inline constexpr std::size_t polls_per_miss = 64;
/// Bounds the search of one donor.
inline constexpr std::size_t segments_tried_per_donor = 8;
/// A graph keeps what it adopts, so that is at most this many times what it would grow by.
inline constexpr std::size_t largest_adoption_factor = 2;
/// Bounds the host memory, at about 20 KiB a heap. Beyond it, the least recently used heap is retired.
inline constexpr std::size_t most_stream_heaps = 1024;

// Pages. The driver's cost goes by their number, and a page that is partly live cannot move.

/// A page is about this part of the pool's live peak, since pages that follow the size of their first block
/// make a language model take 5% more memory,
inline constexpr std::size_t pages_in_peak = 320;
/// at most this part of `max_pool_size`,
inline constexpr std::size_t pages_in_capacity = 1024;
/// and at most as large as the driver's own chunks.
inline constexpr std::size_t largest_page = 32 * mebibyte;
/// The slack is what a pool may have beyond its live peak before it moves pages, in these parts of that peak.
inline constexpr std::size_t slack_scale = 1000;
inline constexpr std::size_t usual_slack = 10;
/// Small segments may add this much, rather than lie among the large blocks.
inline constexpr std::size_t slack_for_small_segments = 10;
/// Sizes that are drawn at random need about this much to get by without moves.
inline constexpr std::size_t most_slack = 180;
/// A smaller pool has few blocks, and so needs relatively more. What it gains is measured as for this size.
inline constexpr std::size_t least_size_for_slack = 256 * mebibyte;
/// The slack doubles after this many moves that the pool has not earned. One miss alone never doubles it.
inline constexpr std::int64_t moves_to_double_slack = 32;
/// A few huge blocks do not make a habit, so one miss counts as at most this many.
inline constexpr std::size_t most_moves_counted = 16;
/// A move takes about 55 microseconds. A pool earns one in a hundred times that,
inline constexpr std::chrono::milliseconds time_between_moves{5};
/// and with the hits that cost ten times that.
inline constexpr std::uint64_t allocations_between_moves = 8000;
/// A job's moves come in bursts, so it can save up for this many.
inline constexpr std::int64_t most_saved_moves = 512;
/// A full pool may keep this much in the free parts of live pages beyond its limit, as the driver may in a
/// chunk.
inline constexpr std::size_t most_scraps_aside = 32 * mebibyte;
/// Another thread on the same stream can take what a miss has mapped, or the hole that it had chosen.
inline constexpr int most_mappings_in_a_miss = 4;

/// Below this, copying a buffer that grows takes too little memory to be worth the time of moving its pages.
inline constexpr std::size_t least_pages_to_carry = 16 * mebibyte;

// Plain allocations. Free memory joins only within one, and one live block keeps all of it.

/// A small request gets an allocation of this part of the pool,
inline constexpr std::size_t allocations_in_pool = 4;
/// up to this size, which is enough for several threads to share the pinning.
inline constexpr std::size_t largest_padded_allocation = 64 * mebibyte;
/// A request that is larger than any before is padded to the pool's free bytes, up to this many times its
/// size. Sizes that keep growing would otherwise leave an allocation behind at each step.
inline constexpr std::size_t record_size_factor = 2;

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
/// From this round on, exhaustion retires the heaps whose streams keep stamping their memory.
inline constexpr int first_round_to_retire = 1;
/// Before this round, it waits for the whole device only if no fence is pending.
inline constexpr int first_round_to_wait_for_device = 2;
/// Dropping a hold can leave a segment idle with a stamp that is still pending, so a trim looks twice.
inline constexpr int trim_rounds = 2;
/// A second, for another process to let go, or another thread to finish its call to the source.
inline constexpr int pauses_for_others = 10000;
/// The driver announces the end of a graph from a thread of its own, a little after it is destroyed.
inline constexpr int pauses_for_graphs = 100;
/// During those waits, a full search of the pool is made only this often.
inline constexpr int pauses_between_searches = 16;
/// A wait for fences breaks off this often, since another thread may have freed memory.
inline constexpr int pauses_without_progress = 64;

/// A tenth of a second, for the GPU to finish with pages that would otherwise have to be created.
inline constexpr int pauses_for_pages = 1000;

/// A free tries each step this often, so that one passing failure does not cost a wait for the device later.
inline constexpr int tries_in_a_free = 2;

}  // namespace detail
CUPOOL_END_NAMESPACE
