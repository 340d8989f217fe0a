// A freed block's way into the quarantine, and out of it to the keeper.
//
// No launch here makes a user's stream wait. One runs on that stream only if all earlier launches on its
// blocks are on it too, or have ended. Any other runs on a stream of the checker's own.
//
// A kernel touches a block only behind that block's earlier launches, and the block returns to its keeper
// only behind them all. test/core/checked_programs.cpp checks that.
//
// A block that others may still use gets no poison until the keeper says that they have finished. A loose
// free leaves the poison to its stream's next allocation, which is when the framework would have reused the
// block.
#pragma once

#include "checker_state.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// One call's work. It has no lock between its methods.
class passage {
 public:
  explicit passage(checker_state& checks) noexcept : checks_{checks}, log_{checks.last_log()} {}

  /// Poisons `freed`, if there is one, and the lane's blocks of that size whose time has come. Then it keeps
  /// the quarantine to its budget.
  void admit(const venue& here, const checked_block& like, const block_ptr& freed) noexcept CUPOOL_UNLOCKED
      try {
    const turns::turn own_turn{checks_.hands};
    block_list incoming, leaving, released;
    {
      const mutex_lock lock{checks_.lock};
      quarantine& waiting = checks_.blocks.quarantine_for(like);
      bool asks = true;  // Holds end in their order, as a rule.
      incoming = waiting.take_unpoisoned(here.id, [&](checked_block& block) {
        if (block.is_loose && freed) return false;
        if (!block.has_borrowers) return true;
        asks = asks && is_rid_of_borrowers(block);
        return asks;
      });
      if (freed && freed->has_borrowers) is_rid_of_borrowers(*freed);
      if (freed) incoming.push_back(freed);
      leaving = waiting.make_room(here.id, incoming);
    }
    block_list elsewhere = split_off_unordered(here, leaving);
    if (!try_to_launch(here, incoming, leaving)) incoming.clear(), leaving.clear();
    const bool keeps_spares = checks_.keeper.allows_reuse();
    {
      const mutex_lock lock{checks_.lock};
      quarantine& waiting = checks_.blocks.quarantine_for(like);
      for (const block_ptr& block : leaving)
        keeps_spares && block->is_poisoned ? waiting.add_spare(block, released) : released.push_back(block);
      for (const block_ptr& block : released) checks_.blocks.remove(*block);
      for (const block_ptr& block : incoming) waiting.add(block);
      waiting.take_excess(elsewhere, quarantine::newest::stays);
    }
    for (const block_ptr& block : released) hand_back(*block, here.for_release());
    if (!elsewhere.empty()) dismiss_elsewhere(elsewhere, waiting::forbidden);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the blocks in hand stay allocated.
  }

  /// Launches nothing. If the block has no poison yet, a later call sees to that.
  void park(const block_ptr& freed) noexcept try {
    const mutex_lock lock{checks_.lock};
    checks_.blocks.quarantine_for(*freed).add(freed);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
  }

  void precede_allocation(const venue& here, const checked_block& like) CUPOOL_UNLOCKED {
    if (checks_.is_over_budget()) dismiss_from(&block_ledger::take_excess, here, give_way_depth::all);
    if (checks_.has_unpoisoned()) admit(here, like, nullptr);
  }

  /// With a venue, its stream can have its own blocks again at once.
  void give_way(const std::optional<venue>& here, give_way_depth depth) CUPOOL_UNLOCKED {
    dismiss_from(&block_ledger::empty_quarantines, here, depth);
    if (depth != give_way_depth::all_with_waits) return;
    checks_.hands.await_others();
    dismiss_from(&block_ledger::empty_quarantines, here, depth);
  }

  /// Ends a free. Its block must not take the room that another thread has just made for itself.
  void yield_to_shortage(const std::optional<venue>& here) noexcept CUPOOL_UNLOCKED try {
    if (checks_.shortages != 0) give_way(here, give_way_depth::all);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
  }

  /// Frees a block with no check, behind the launches that it has had. If they cannot be followed, it stays
  /// allocated.
  void pass_on(const checked_block& block, CUstream stream,
               unsigned long long stream_id) noexcept CUPOOL_UNLOCKED {
    const bool is_safe = block.is_loose || try_to_hold(block, stream_id) || try_to_hold(block, stream_id);
    is_safe ? release(block, stream) : forget(block);
  }

  /// Whether a launch on that stream would come after all those on the block.
  [[nodiscard]] bool is_ordered(const checked_block& block, unsigned long long stream_id) const {
    const auto comes_first = [&](const std::optional<launch_mark>& mark) {
      return !mark || mark->stream_id == stream_id || log_.has_ended(*mark);
    };
    return comes_first(block.armed) && comes_first(block.last_launch);
  }

  void plan_verification(sweep_plan& plan, const block_ptr& block) const {
    plan.verify(block->guards(), block);
    if (block->is_poisoned) plan.verify(block->body(checks_.settings.of_large_blocks), block);
  }

 private:
  void dismiss_from(block_list (block_ledger::*take)(), const std::optional<venue>& here,
                    give_way_depth depth) CUPOOL_UNLOCKED {
    const turns::turn own_turn{checks_.hands};
    mutex_lock lock{checks_.lock};
    block_list own = (checks_.blocks.*take)();
    lock.unlock();
    block_list elsewhere = here ? split_off_unordered(*here, own) : std::exchange(own, {});
    if (here) dismiss(*here, own);
    if (depth == give_way_depth::finished) {
      const auto first_kept =
          std::stable_partition(elsewhere.begin(), elsewhere.end(), [&](const block_ptr& block) {
            return block->is_loose || is_ordered(*block, checker::no_stream_id);
          });
      std::for_each(first_kept, elsewhere.end(), [&](const block_ptr& block) { park(block); });
      elsewhere.erase(first_kept, elsewhere.end());
    }
    dismiss_elsewhere(elsewhere, waiting::allowed);
  }

  bool is_rid_of_borrowers(checked_block& block) const {
    block.has_borrowers = checks_.keeper.is_held(block.outer_pointer(), block.lane);
    return !block.has_borrowers;
  }

  block_list split_off_unordered(const venue& here, block_list& blocks) const {
    const auto first = std::partition(blocks.begin(), blocks.end(), [&](const block_ptr& block) {
      return block->lane == here.id && is_ordered(*block, here.id);
    });
    block_list others{first, blocks.end()};
    blocks.erase(first, blocks.end());
    return others;
  }

  /// A stream may free a block that it has never waited for, whose memory an earlier owner on the allocating
  /// stream still uses. Only the kernel can tell, so it leaves the poison to that stream's launch then.
  void plan_admission(sweep_plan& plan, const venue& here, const block_ptr& block) const {
    sweep poison = block->body(checks_.settings.of_large_blocks);
    const bool follows_arming = is_ordered(*block, here.id);
    if (follows_arming) {
      plan.verify(block->guards(), block);
    } else {
      poison.only_after = log_.start_of(*block->armed);
    }
    block->is_poisoned = !block->has_borrowers && (follows_arming || !block->was_resized);
    if (block->is_poisoned) plan.fill(poison);
  }

  /// One launch poisons `incoming` and verifies `leaving`. If it fails, they all go to the keeper.
  bool try_to_launch(const venue& here, const block_list& incoming,
                     const block_list& leaving) CUPOOL_UNLOCKED {
    if (incoming.empty() && leaving.empty()) return true;
    try {
      sweep_plan plan;
      for (const block_ptr& block : incoming) plan_admission(plan, here, block);
      for (const block_ptr& block : leaving) plan_verification(plan, block);
      const launch_mark mark = checks_.run(here, plan);
      for (const block_ptr& block : incoming) block->last_launch = mark;
      for (const block_ptr& block : leaving) block->last_launch = mark;
      return true;
    } catch (const cuda_error&) {
      for (const block_ptr& block : incoming) abandon(*block, here);
      for (const block_ptr& block : leaving) abandon(*block, here);
      return false;
    }
  }

  void dismiss(const venue& here, const block_list& leaving) CUPOOL_UNLOCKED {
    if (!try_to_launch(here, {}, leaving)) return;
    for (const block_ptr& block : leaving) release(*block, here.for_release());
  }

  /// After a failure, a part of the launch may still run.
  void abandon(checked_block& block, const eager_stream& launched_on) CUPOOL_UNLOCKED {
    if (block.is_loose && block.lane != launched_on.id) block.lane = checker::no_stream_id;
    pass_on(block, launched_on.handle, launched_on.id);
  }

  /// Those that have finished are verified on the service stream, if the caller may wait for that. No event
  /// shows when the others of a loose free have, so those get no last check.
  void dismiss_elsewhere(const block_list& blocks, waiting for_service) CUPOOL_UNLOCKED {
    block_list finished;
    std::map<unsigned long long, block_list> by_lane;
    for (const block_ptr& block : blocks) {
      if ((block->is_loose || for_service == waiting::allowed) && is_ordered(*block, checker::no_stream_id)) {
        finished.push_back(block);
      } else if (block->is_loose) {
        release(*block, nullptr);
      } else {
        by_lane[block->lane].push_back(block);
      }
    }
    dismiss({log_.kit().service(), /*is_synchronous=*/true}, finished);
    for (const auto& [lane, unfinished] : by_lane) {
      if (const std::optional<eager_stream> follower = try_to_follow(lane, unfinished)) {
        dismiss({*follower, /*is_synchronous=*/false}, unfinished);
      } else {
        for (const block_ptr& block : unfinished) pass_on(*block, nullptr, checker::no_stream_id);
      }
    }
  }

  /// A stream of the checker's that is behind all launches on the blocks.
  template <class Blocks>
  std::optional<eager_stream> try_to_follow(unsigned long long lane,
                                            const Blocks& blocks) const CUPOOL_UNLOCKED try {
    std::map<unsigned long long, std::uint64_t> latest;
    for (const auto& block : blocks) {
      for (const std::optional<launch_mark>& mark : std::array{block->armed, block->last_launch}) {
        if (mark) latest[mark->stream_id] = std::max(latest[mark->stream_id], mark->number);
      }
    }
    const driver_scope scope{checks_.service};
    const eager_stream follower = log_.kit().follower_of(lane);
    for (const auto& [stream_id, number] : latest) log_.put_behind(follower.handle, {stream_id, number});
    return follower;
  } catch (const cuda_error&) {
    return std::nullopt;
  }

  bool try_to_hold(const checked_block& block, unsigned long long stream_id) const noexcept CUPOOL_UNLOCKED
      try {
    if (is_ordered(block, stream_id)) return true;
    const launch_mark& first = block.armed ? *block.armed : *block.last_launch;
    const std::optional<eager_stream> follower = try_to_follow(first.stream_id, std::array{&block});
    if (follower) checks_.keeper.hold_behind(follower->handle, block.outer_pointer());
    return follower.has_value();
  } catch (const std::exception&) {
    return false;
  }

  void forget(const checked_block& block) const noexcept {
    const mutex_lock lock{checks_.lock};
    checks_.blocks.remove(block);
  }

  void release(const checked_block& block, CUstream stream) const noexcept CUPOOL_UNLOCKED {
    forget(block);
    hand_back(block, stream);
  }

  void hand_back(const checked_block& block, CUstream stream) const noexcept CUPOOL_UNLOCKED {
    block.is_loose ? checks_.keeper.release_loosely(block.lane, block.outer_pointer())
                   : checks_.keeper.release(stream, block.outer_pointer());
  }

  checker_state& checks_;
  launch_log& log_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
