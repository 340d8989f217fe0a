// The facade's way into the rest of the cache.

#include "block_cache.hpp"
#include "allocate.hpp"
#include "free/borrow.hpp"
#include "free/deallocate.hpp"
#include "make_room.hpp"
#include "overflow.hpp"
#include "resize.hpp"
#include "supply/groups.hpp"
#include "trim.hpp"
#include "validate.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

block_cache::block_cache(stream_caches& hits, std::unique_ptr<memory_source> source,
                         const cache_settings& settings, neighbours& others)
    : state_{std::make_unique<engine>(std::move(source), settings, hits, others)} {
  // Wrapping a pool is as frequent as making a resource, and must not block.
  if (!state_->can.has_other_users) warm_up(*state_);
}

block_cache::~block_cache() {
  const relaxed_capture relaxed;
  state_.reset();
}

memory_source& block_cache::source() const noexcept { return *state_->source; }

void* block_cache::allocate_on_miss(CUstream stream, std::size_t bytes, std::size_t alignment) {
  return allocate_or_throw(*state_, stream, bytes, alignment);
}

void* block_cache::try_allocate_on_miss(CUstream stream, std::size_t bytes, std::size_t alignment) {
  return allocate_or_null(*state_, stream, bytes, alignment, waiting::forbidden);
}

void* block_cache::allocate_if_room(CUstream stream, std::size_t bytes, std::size_t alignment,
                                    waiting for_work) {
  return allocate_or_null(*state_, stream, bytes, alignment, for_work, when_exhausted::give_up);
}

void* block_cache::allocate_overflow(CUstream stream, std::size_t bytes, std::size_t alignment,
                                     overflow_mapper& mapper) {
  return detail::allocate_overflow(*state_, stream, bytes, alignment, mapper);
}

bool block_cache::has_overflow() const {
  const pool_guard guard{*state_};
  return state_->store.host_bytes() != 0;
}

void block_cache::end_overflow(overflow_mapper& mapper) { detail::end_overflow(*state_, mapper); }

void block_cache::deallocate_on_miss(CUstream stream, bool known_eager, void* pointer,
                                     std::size_t bytes) noexcept {
  deallocate_in_order(state_->frees, {stream, known_eager}, pointer, bytes);
}

void block_cache::deallocate_loosely(unsigned long long id, void* pointer) noexcept {
  if (const auto problem = free_loosely_at(state_->frees, id, reinterpret_cast<std::uintptr_t>(pointer)))
    report({pointer, 0, problem->reason}, problem->outcome);
}

void block_cache::fence_loose_memory() {
  const driver_scope scope{state_->source->service};
  pool_lock lock{*state_};
  if (is_worth_a_context_fence(*state_, nullptr)) fence_contexts(lock);
}

bool block_cache::set_tag(const void* pointer, block_tag tag) noexcept {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  const pool_guard guard{*state_};
  const segment* const parent = state_->store.containing(address);
  if (parent == nullptr) return false;
  stream_heap& owner = owner_of(*parent);
  const hit_lock lock{owner};
  block* const item = owner.blocks().find_live(address);
  if (item != nullptr) item->tag = tag;
  return item != nullptr;
}

bool block_cache::can_resize() const noexcept { return state_->cuts_runs; }

bool block_cache::resize(CUstream stream, void*& pointer, std::size_t bytes) {
  return resize_block(*state_, stream, pointer, bytes);
}

std::shared_ptr<scratch_group> block_cache::make_group() { return detail::make_group(*state_); }

void block_cache::join_group(const std::shared_ptr<scratch_group>& group, CUstream stream) {
  detail::join_group(*state_, group, stream);
}

void block_cache::record_use(const void* pointer, CUstream stream) {
  detail::record_use(*state_, pointer, stream);
}

void block_cache::record_stream(const void* pointer, CUstream stream) {
  state_->recorded.record(*state_, pointer, stream);
}

loan block_cache::lend(const void* pointer, std::size_t bytes) {
  const pool_guard guard{*state_};
  block& item = hold_live_block(*state_, pointer, bytes);
  segment& parent = *item.parent;
  return {&item, &parent, parent.base, parent.size, parent.id, parent.kind == segment_kind::whole};
}

void block_cache::hold_for_recorded_streams(const void* pointer) noexcept {
  detail::hold_for_recorded_streams(state_->frees, pointer);
}

bool block_cache::has_other_users(const void* pointer, unsigned long long stream_id) {
  return detail::has_other_users(*state_, pointer, stream_id);
}

void block_cache::lend_again(const loan& running) noexcept {
  const pool_guard guard{*state_};
  const heap_lock lock{owner_of(*running.item)};
  CUPOOL_ASSERT(running.item->hold_count != 0);
  add_hold(*running.item);
}

void block_cache::end_loan(const loan& ended) noexcept {
  if (!driver_usable()) return;
  const pool_guard guard{*state_};
  drop_hold(*ended.item);
}

void block_cache::begin_export(const loan& running) noexcept {
  const pool_guard guard{*state_};
  CUPOOL_ASSERT(running.item->hold_count != 0);
  ++running.parent->export_count;
}

void block_cache::end_export(const loan& earlier) noexcept {
  if (!driver_usable()) return;
  const pool_guard guard{*state_};
  CUPOOL_ASSERT(earlier.parent->export_count != 0);
  --earlier.parent->export_count;
}

void block_cache::add_reclaimer(std::weak_ptr<reclaimer> added) { state_->reclaimers.add(std::move(added)); }

void block_cache::await_reclaimers(reclaimer::occasion why) { state_->reclaimers.await(why); }

bool block_cache::spans(const void* pointer) const {
  const pool_guard guard{*state_};
  return state_->store.containing(reinterpret_cast<std::uintptr_t>(pointer)) != nullptr;
}

bool block_cache::owns(const void* pointer) const { return live_block_around(*state_, pointer) != nullptr; }

bool block_cache::has_block_at(const void* pointer) const {
  return pointer != nullptr && live_block_around(*state_, pointer) == pointer;
}

bool block_cache::is_taken(const void* pointer) const {
  return detail::is_taken(*state_, reinterpret_cast<std::uintptr_t>(pointer));
}

void block_cache::set_observer(segment_observer* observer) {
  const pool_guard guard{*state_};
  state_->store.set_observer(observer);
}

void block_cache::set_limit(std::size_t bytes) { detail::set_limit(*state_, bytes); }

std::size_t block_cache::limit() const {
  const pool_guard guard{*state_};
  return state_->store.limit();
}

bool block_cache::is_metered() const noexcept { return state_->gauge.is_metered(); }
void block_cache::set_capacity(std::size_t bytes) { detail::set_capacity(*state_, bytes); }
std::size_t block_cache::capacity() const { return read_limit().capacity; }

bool block_cache::could_ever_fit(std::size_t bytes) const { return detail::could_ever_fit(*state_, bytes); }
limit_reading block_cache::read_limit() const { return detail::read_limit(*state_); }

bool block_cache::charge_in_place_of_cache(std::size_t bytes) noexcept {
  return detail::charge_in_place_of_cache(*state_, bytes);
}
bool block_cache::charge(std::size_t bytes) { return detail::charge(*state_, bytes); }
void block_cache::charge_for(std::size_t bytes, const std::function<bool()>& acquire) {
  detail::charge_for(*state_, bytes, acquire);
}

void block_cache::discharge(std::size_t bytes) noexcept { detail::discharge(*state_, bytes); }

void block_cache::set_threshold(std::size_t bytes) {
  if (!state_->can.releases_in_order) return;
  pool_lock lock{*state_};
  apply_threshold(lock, bytes);
  state_->supplies->fit_threshold(lock);
}

void block_cache::set_handler(out_of_memory_handler handler) { state_->handler.set(std::move(handler)); }

void block_cache::trim_to(std::size_t bytes, trim_depth depth) {
  if (depth == trim_depth::everything) return trim(*state_, bytes);
  trim_finished(*state_, bytes, depth == trim_depth::finished ? waiting::allowed : waiting::forbidden);
}

void block_cache::wait_for_device() {
  const driver_scope scope{state_->source->service};
  detail::wait_for_device(*state_);
}

bool block_cache::wind_down(waiting for_users) { return detail::wind_down(*state_, for_users); }
void block_cache::refresh() { try_collect(*state_); }
pool_statistics block_cache::statistics() const { return read_statistics(*state_); }
pool_snapshot block_cache::snapshot() const { return take_snapshot(*state_); }
std::size_t block_cache::live_bytes() const { return count_blocks(*state_).live_bytes; }
void block_cache::validate() const { detail::validate(*state_); }

}  // namespace detail
CUPOOL_END_NAMESPACE
