// The looks at all of a checker's blocks: on request, around a sleep, and at the end.
#pragma once

#include "../driver/free_wait.hpp"
#include "passage.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Any GPU may have written to a block. Unlike a synchronise, this breaks no capture.
inline void wait_for_all_writers() CUPOOL_UNLOCKED {
  for (CUcontext context : active_primary_contexts()) wait_as_a_free_does(context);
}

/// Queues the verification of each block whose launches have ended. Its caller keeps the lock until that has
/// run, so that no block goes to the keeper meanwhile.
inline launch_mark verify_all(checker_state& checks) CUPOOL_REQUIRES(checks.lock) CUPOOL_UNLOCKED {
  launch_log& log = checks.last_log();
  const passage steps{checks};
  sweep_plan plan;
  log.poll();
  for (const auto& [base, block] : checks.blocks.all()) {
    if (!block->is_in_hand && block->armed && steps.is_ordered(*block, checker::no_stream_id))
      steps.plan_verification(plan, block);
  }
  return log.run(log.kit().service(), plan);
}

inline void examine_all(checker_state& checks) CUPOOL_UNLOCKED {
  try {
    launch_log& log = checks.log();
    const driver_scope scope{checks.service};
    wait_for_all_writers();
    const mutex_lock lock{checks.lock};
    log.await(verify_all(checks));
  } catch (const cuda_error&) {  // What was found before a crash may be its cause.
    checks.last_log().salvage();
    checks.report_findings();
    throw;
  }
  checks.report_findings();
}

/// Says whether all launches have ended within about two seconds.
inline bool await_launches_briefly(launch_log& log) CUPOOL_UNLOCKED {
  const std::chrono::nanoseconds until = read_clock() + std::chrono::seconds{2};
  for (; !log.poll(); pause_for_gpu()) {
    if (read_clock() > until) return false;
  }
  return true;
}

/// A program may exit while a kernel runs on, so this waits for nothing without a bound.
inline void examine_before_exit(checker_state& checks) noexcept CUPOOL_UNLOCKED {
  launch_log& log = checks.last_log();
  checks.forget_lost_blocks();
  try {
    if (!log.kit().context.destroyed()) {
      const context_scope scope{log.kit().context.handle};
      await_launches_briefly(log);
      const mutex_lock lock{checks.lock};
      verify_all(checks);
      await_launches_briefly(log);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
  log.salvage();
  checks.report_findings();
}

/// When it returns, no launch that is still to be queued touches a block that exists now.
inline void disarm_all(checker_state& checks) CUPOOL_UNLOCKED {
  checks.log();
  mutex_lock lock{checks.lock};
  const std::uint64_t last = checks.blocks.last_serial();
  for (bool has_more = true; has_more;) {
    has_more = false;
    for (const auto& [base, block] : checks.blocks.all()) {
      if (block->serial > last) continue;
      has_more = has_more || !block->is_live;
      if (block->is_live && block->armed) block->last_launch = std::exchange(block->armed, std::nullopt);
    }
    lock.unlock();
    passage{checks}.give_way(std::nullopt, give_way_depth::all);
    if (has_more) pause_for_gpu();
    lock.lock();
  }
}

inline void rearm_all(checker_state& checks) CUPOOL_UNLOCKED {
  launch_log& log = checks.log();
  const driver_scope scope{checks.service};
  const mutex_lock lock{checks.lock};
  const passage steps{checks};
  block_list dormant;
  sweep_plan plan;
  for (const auto& [base, block] : checks.blocks.all()) {
    if (!block->is_live || block->guard == 0 || block->armed ||
        !steps.is_ordered(*block, checker::no_stream_id))
      continue;
    dormant.push_back(block);
    plan.fill(block->guards());
  }
  const launch_mark mark = log.run(log.kit().service(), plan);
  for (const block_ptr& block : dormant) block->armed = mark;
  log.await(mark);
}

/// Of those that `is_wanted` accepts. Makes no driver call.
template <class IsWanted>
std::vector<memory_fault> group_live_blocks(checker_state& checks, IsWanted is_wanted) {
  std::vector<block_origin> found;
  {
    const mutex_lock lock{checks.lock};
    for (const auto& [base, block] : checks.blocks.all()) {
      if (block->is_live && !block->is_given_up && is_wanted(*block)) found.push_back(*block);
    }
  }
  return leaks_among(std::move(found));
}

inline void report_leaks(checker_state& checks) noexcept try {
  const auto is_new = [](checked_block& block) { return !std::exchange(block.is_known_leak, true); };
  for (const memory_fault& leak : group_live_blocks(checks, is_new)) {
    if (!is_expected(leak)) report(leak);
  }
} catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
}

}  // namespace detail
CUPOOL_END_NAMESPACE
