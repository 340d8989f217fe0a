// A checker's allocations and frees, and the facade's way into the rest.

#include "checker.hpp"

#include "../driver/capture_gate.hpp"
#include "hub.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

checker::checker(block_keeper& keeper, service_context& service, const check_settings& settings)
    : state_{std::make_unique<checker_state>(keeper, service, settings)} {
  process_wide<stack_reader>();
  hub().add(*state_);
}

checker::~checker() { hub().remove(*state_); }

const check_settings& checker::settings() const noexcept { return state_->settings; }

/// Sets the block's guard and addresses. False if there is no room.
inline bool take_memory(checker_state& checks, passage& steps, const std::optional<venue>& here,
                        const checked_request& wanted, const checker::taker& take, checked_block& block) {
  const bool fits_guards = wanted.bytes <= largest_request / 2 && wanted.alignment <= largest_request / 4;
  block.guard = here && fits_guards ? guard_for(wanted.bytes) : 0;
  std::size_t front =
      block.guard != 0 && checks.settings.guards_fronts ? std::max(block.guard, wanted.alignment) : 0;
  const auto take_all = [&](checker::attempt which) {
    return take(front + wanted.bytes + block.guard, which);
  };
  void* base = take_all(checker::attempt::first);
  if (base == nullptr) {
    const auto end = [](std::atomic<int>* shortages) { --*shortages; };
    const std::unique_ptr<std::atomic<int>, decltype(end)> at_return{&checks.shortages, end};
    ++checks.shortages;
    steps.give_way(here, wanted.for_room == waiting::allowed ? give_way_depth::all_with_waits
                                                             : give_way_depth::finished);
    // The last block that a limit has room for goes without guards.
    if (!checks.keeper.has_room_for(front + wanted.bytes + block.guard)) front = block.guard = 0;
    base = take_all(checker::attempt::last);
  }
  block.base = reinterpret_cast<std::uintptr_t>(base);
  block.address = block.base + front;
  return base != nullptr;
}

/// Says whether there was one. The launch that has verified it stands for the one that would arm it.
inline bool take_spare(checker_state& checks, const venue& here, const checked_request& wanted,
                       const block_ptr& block) {
  if (!checks.has_spares() || !checks.keeper.allows_reuse()) return false;
  const mutex_lock lock{checks.lock};
  const block_ptr spare =
      checks.blocks.quarantine_for(*block).take_spare(here.id, wanted.bytes, wanted.alignment);
  if (!spare) return false;
  block->base = spare->base;
  block->address = spare->address;
  block->guard = spare->guard;
  block->armed = spare->last_launch;
  checks.blocks.add_live(block);
  return true;
}

/// If it throws, the keeper has the memory again.
inline void arm(checker_state& checks, const std::optional<venue>& here, const block_ptr& block) try {
  if (block->guard != 0) {
    sweep_plan plan;
    plan.fill(block->guards());
    plan.fill(block->body(checks.settings.of_large_blocks));
    block->armed = checks.run(*here, plan);
  }
  const mutex_lock lock{checks.lock};
  checks.blocks.add_live(block);
} catch (...) {
  checks.keeper.release(here ? here->handle : block->stream, block->outer_pointer());
  throw;
}

void* checker::allocate(const checked_request& wanted, const taker& take) {
  checker_state& checks = *state_;
  const auto block = std::make_shared<checked_block>();
  block->allocated_by = read_stack();
  block->bytes = wanted.bytes;
  block->stream = wanted.stream;
  block->tag = wanted.tag;
  block->scope = label_of(wanted.tag);
  hub().note_stream(wanted.stream, checks.service.device());

  // To a thread with no context, a default stream's block is usable on every stream.
  const bool is_for_all = is_default_stream(wanted.stream) &&
                          !is_current_context(checks.last_log().kit().context.handle) &&
                          current_context().handle == nullptr;
  std::optional<venue> here;
  if (checks.keeper.is_reachable()) here = checks.locate(is_for_all ? nullptr : wanted.stream);
  passage steps{checks};
  block->lane = here ? here->id : no_stream_id;
  if (here) steps.precede_allocation(*here, *block);
  if (!(here && take_spare(checks, *here, wanted, block))) {
    if (!take_memory(checks, steps, here, wanted, take, *block)) return nullptr;
    arm(checks, here, block);
  }
  checks.report_findings();
  return block->pointer();
}

/// Gives a block that the keeper may have moved a new record. Earlier launches keep the old one.
inline void enter_resized(checker_state& checks, const venue& here, const block_ptr& block, void* base,
                          std::size_t bytes) {
  const std::size_t old_bytes = std::exchange(block->bytes, bytes);
  block->address += reinterpret_cast<std::uintptr_t>(base) - block->base;
  block->base = reinterpret_cast<std::uintptr_t>(base);
  if (block->armed && bytes != old_bytes) {
    try {
      sweep_plan plan;
      plan.fill(block->guards());
      if (bytes > old_bytes) plan.fill(block->body(checks.settings.of_large_blocks, old_bytes));
      block->armed = checks.run(here, plan);
    } catch (const cuda_error&) {
      block->last_launch = std::exchange(block->armed, std::nullopt);
    }
  }
  const mutex_lock lock{checks.lock};
  checks.blocks.add_live(block);
}

bool checker::resize(CUstream stream, void*& pointer, std::size_t bytes, const resizer& change) {
  checker_state& checks = *state_;
  const std::optional<venue> here = checks.locate(stream);
  mutex_lock lock{checks.lock};
  const block_ptr old = checks.blocks.live_at(pointer);
  if (!here || !old || !passage{checks}.is_ordered(*old, here->id)) return false;
  // Its new guard could lie where they read.
  if (old->has_borrowers && checks.keeper.is_held(old->outer_pointer(), here->id)) return false;
  const auto block = std::make_shared<checked_block>(*old);
  block->was_resized = true;
  // Another thread can get its old addresses before this has the new ones.
  checks.blocks.mark_freed(*old);
  checks.blocks.remove(*old);
  lock.unlock();

  void* base = block->outer_pointer();
  const auto enter = [&](std::size_t size) {
    enter_resized(checks, *here, block, base, size);
    pointer = block->pointer();
  };
  bool is_done = false;
  try {
    if (old->armed) {
      sweep_plan plan;
      plan.verify(old->guards(), old);
      block->armed = checks.run(*here, plan);
    }
    is_done = change(base, block->outer_bytes() - block->bytes + bytes);
  } catch (...) {
    enter(old->bytes);
    throw;
  }
  enter(is_done ? bytes : old->bytes);
  return is_done;
}

void* checker::note_free(const void* pointer) noexcept {
  checker_state& checks = *state_;
  if (!checks.gets_notes.load(std::memory_order_relaxed)) checks.gets_notes = true;
  mutex_lock lock{checks.lock};
  const block_ptr block = checks.blocks.live_at(pointer);
  if (!block) return nullptr;
  if (std::exchange(block->is_given_up, true)) return block->outer_pointer();
  lock.unlock();
  const call_stack stack = read_stack();
  lock.lock();
  block->freed_by = stack;
  return block->outer_pointer();
}

/// Null unless a live block starts there. With no stream, the free counts as one on the block's own.
inline block_ptr begin_checked_free(checker& self, checker_state& checks, const void* pointer,
                                    std::optional<CUstream> stream) noexcept {
  // Where no free has been noted, taking the stack needs no look at the block first.
  std::optional<call_stack> stack;
  checks.gets_notes.load(std::memory_order_relaxed) ? void(self.note_free(pointer))
                                                    : void(stack = read_stack());
  const mutex_lock lock{checks.lock};
  block_ptr block = checks.blocks.live_at(pointer);
  if (!block) return nullptr;
  if (stack) block->freed_by = *stack;
  checks.blocks.mark_freed(*block);
  block->is_in_hand = true;
  block->is_loose = !stream;
  block->free_stream = stream.value_or(block->stream);
  if (block->tag != block_tag::none) note_tagged_free(block->tag, block_ledger::counted_size(*block));
  return block;
}

/// A free goes on without the driver, as it must in a host function.
inline std::optional<venue> try_to_locate(checker_state& checks, CUstream stream) noexcept try {
  return checks.locate(stream);
} catch (const std::exception&) {
  return std::nullopt;
}

bool checker::free(CUstream stream, void* pointer) noexcept {
  checker_state& checks = *state_;
  const std::optional<venue> here = try_to_locate(checks, stream);
  const block_ptr block = begin_checked_free(*this, checks, pointer, stream);
  if (!block) return false;
  passage steps{checks};
  if (!block->armed || (!here && stream != nullptr)) {
    steps.pass_on(*block, stream, here ? here->id : no_stream_id);
    return true;
  }
  if (block->has_borrowers) checks.keeper.hold_for_recorded_streams(block->outer_pointer());
  block->lane = here ? here->id : checks.last_log().kit().service().id;
  here ? steps.admit(*here, *block, block) : steps.park(block);
  if (!here) return true;
  steps.yield_to_shortage(here);
  checks.report_findings();
  return true;
}

/// Says whether it did. That is safe only while no other stream can be using the block.
inline bool try_to_poison_at_once(checker_state& checks, const block_ptr& block) noexcept {
  // A thread that has no context, or another, has another legacy stream.
  const std::optional<venue> here =
      hub().has_other_streams ? std::nullopt : try_to_locate(checks, CU_STREAM_LEGACY);
  if (!here || here->id != block->lane) return false;
  passage{checks}.admit(*here, *block, block);
  checks.report_findings();
  return true;
}

bool checker::free_loosely(std::optional<unsigned long long> stream_id, void* pointer) noexcept {
  checker_state& checks = *state_;
  const block_ptr block = begin_checked_free(*this, checks, pointer, std::nullopt);
  if (!block) return false;
  block->lane = stream_id.value_or(block->lane);
  if (!block->armed || block->lane == no_stream_id)
    return passage{checks}.pass_on(*block, nullptr, block->lane), true;
  if (block->has_borrowers) checks.keeper.hold_for_recorded_streams(block->outer_pointer());
  if (!try_to_poison_at_once(checks, block)) passage{checks}.park(block);
  passage{checks}.yield_to_shortage(std::nullopt);
  return true;
}

void checker::note_loan(const void* pointer, std::size_t bytes) {
  hub().has_other_streams = true;
  const mutex_lock lock{state_->lock};
  const block_ptr block = state_->blocks.live_around(pointer);
  if (!block ||
      bytes > block->address + block_ledger::counted_size(*block) - reinterpret_cast<std::uintptr_t>(pointer))
    refuse_outside_block(pointer, bytes);
  block->has_borrowers = true;
}

const void* checker::live_block_around(const void* pointer) const {
  const mutex_lock lock{state_->lock};
  const block_ptr block = state_->blocks.live_around(pointer);
  return block ? block->pointer() : nullptr;
}

bool checker::spans(const void* pointer) const {
  state_->forget_lost_blocks();
  const mutex_lock lock{state_->lock};
  return state_->blocks.spans(pointer);
}

void checker::amend(pool_statistics& figures) const {
  state_->forget_lost_blocks();
  const mutex_lock lock{state_->lock};
  state_->blocks.amend(figures, state_->settings.sees_all_blocks);
}

void checker::amend(pool_snapshot& snapshot) const {
  const mutex_lock lock{state_->lock};
  for (segment_info& segment : snapshot.segments) state_->blocks.amend(segment);
}

void checker::reset_peak() {
  const mutex_lock lock{state_->lock};
  state_->blocks.reset_peak();
}

std::vector<memory_fault> checker::examine() {
  require_driver_usable();
  examine_all(*state_);
  return state_->claim_faults();
}

template <class Test>
bool has_block_that(checker_state& checks, Test test) {
  const mutex_lock lock{checks.lock};
  const block_ledger::block_map& all = checks.blocks.all();
  return std::any_of(all.begin(), all.end(), [&](auto& entry) { return test(*entry.second); });
}

/// If it fails, the caller's own calls will show a failing GPU.
void checker::give_way(give_way_depth depth) noexcept try {
  checker_state& checks = *state_;
  checks.forget_lost_blocks();
  if (has_block_that(checks, [](const checked_block& block) { return !block.is_live; })) checks.log();
  if (depth == give_way_depth::all_with_waits &&
      has_block_that(checks, [](const checked_block& block) { return block.is_loose; })) {
    if (const between_captures pass; pass) wait_for_all_writers();
  }
  passage{checks}.give_way(std::nullopt, depth);
  checks.report_findings();
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
}

void checker::suspend() {
  examine_all(*state_);
  disarm_all(*state_);
}

void checker::resume() noexcept try {
  rearm_all(*state_);
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the blocks stay unchecked.
}

void checker::end() noexcept {
  give_way(give_way_depth::all);
  report_leaks(*state_);
}

std::vector<memory_fault> checker::live_blocks() const {
  return group_live_blocks(*state_, [](const checked_block&) { return true; });
}

bool checker::has_ended(waiting for_launches) noexcept try {
  give_way(give_way_depth::all);
  launch_log& log = state_->last_log();
  const bool is_over = log.kit().context.destroyed() || log.poll() ||
                       (for_launches == waiting::allowed && (wait_for_all_writers(), log.poll()));
  log.salvage();
  state_->report_findings();
  return is_over && !has_block_that(*state_, [](const checked_block& block) { return !block.is_live; });
} catch (const std::exception&) {
  return false;
}

void expect_other_streams() noexcept { hub().has_other_streams = true; }

bool awaits_its_free(const void* pointer) noexcept { return hub().awaits_its_free(pointer); }

void set_expected_faults(bool (*is_expected)(const memory_fault&)) noexcept {
  process_wide<fault_filter>().is_expected = is_expected;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
