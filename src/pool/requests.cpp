// The requests that a program's inline code cannot serve: those in a scope, those that must not wait, those
// with odd arguments or an observer, and changes of size.

#include <algorithm>
#include <cupool/detail/adapters/pool_calls.hpp>

#include "../scopes/scope_table.hpp"
#include "observed.hpp"
#include "pool_state.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// The room that a request has in its scope while the pool serves it. With no scope, it is always granted.
class scope_claim {
 public:
  scope_claim(block_tag tag, std::size_t size) noexcept
      : in_{tag != block_tag::none ? &scope_table::find(tag) : nullptr},
        size_{size},
        refusal_{in_ != nullptr ? in_->claim(size) : std::nullopt} {}
  scope_claim(const scope_claim&) = delete;
  scope_claim& operator=(const scope_claim&) = delete;
  ~scope_claim() {
    if (in_ != nullptr && !refusal_) in_->end_claim(size_, is_used_ ? size_ : 0);
  }

  [[nodiscard]] bool is_refused() const noexcept { return refusal_.has_value(); }
  void throw_if_refused(CUstream stream, std::size_t bytes) const {
    if (refusal_)
      throw out_of_memory{
          bytes, stream, {refusal_->by->name(), refusal_->by->label(), refusal_->taken, refusal_->limit}};
  }
  void use() noexcept { is_used_ = true; }

 private:
  scope* const in_;
  const std::size_t size_;
  const std::optional<scope::refusal> refusal_;
  bool is_used_ = false;
};

CUPOOL_INLINE void* try_hit(pool_state& pool, block_tag tag, CUstream stream, std::size_t bytes,
                            std::size_t alignment) {
  if (tag == block_tag::none) return pool.hits.try_allocate(stream, bytes, alignment);
  scope& books = scope_table::find(tag);
  return pool.hits.try_allocate(
      stream, bytes, alignment, [&](heap& from, std::size_t size, std::size_t aligned_to) {
        block* const taken =
            books.count_if_taken(size, [&] { return untagged_taker{}(from, size, aligned_to); });
        if (taken != nullptr) taken->tag = tag;
        return taken;
      });
}

CUPOOL_NOINLINE inline void* serve_request(pool_state& pool, block_tag tag, CUstream stream,
                                           std::size_t bytes, std::size_t alignment, waiting for_room) {
  if (alignment == 0 || (alignment & (alignment - 1)) != 0) {
    refuse("allocate with alignment " + std::to_string(alignment), "it must be a power of two");
  }
  if (bytes == 0) return nullptr;
  pool.require_usable();
  pool.require_awake();
  const bool sane = bytes <= largest_request && alignment <= largest_request;
  if (sane && !pool.is_usual(bytes, alignment)) {
    if (void* found = observed(pool.id, bytes, stream, tag,
                               [&] { return try_hit(pool, tag, stream, bytes, alignment); }))
      return found;
  }
  scope_claim claim{tag, sane ? round_up(bytes, granule) : bytes};
  if (claim.is_refused() && for_room == waiting::forbidden) return nullptr;
  claim.throw_if_refused(stream, bytes);
  void* const found = observed(pool.id, bytes, stream, tag,
                               [&] { return pool.serve({stream, bytes, alignment, tag, for_room}); });
  if (found != nullptr) claim.use();
  return found;
}

CUPOOL_INLINE void* hit_or_serve(const pool_ref& handle, block_tag tag, CUstream stream, std::size_t bytes,
                                 std::size_t alignment, waiting for_room) {
  pool_state& pool = state_of(handle);
  void* const found =
      pool.is_usual(bytes, alignment) ? try_hit(pool, tag, stream, bytes, alignment) : nullptr;
  return found != nullptr ? found : serve_request(pool, tag, stream, bytes, alignment, for_room);
}

void* pool_front::allocate_with_care(CUstream stream, std::size_t bytes, std::size_t alignment) {
  return serve_request(*static_cast<pool_state*>(this), block_tag::none, stream, bytes, alignment,
                       waiting::allowed);
}

void* allocate_in_scope(const pool_ref& pool, block_tag tag, CUstream stream, std::size_t bytes,
                        std::size_t alignment) {
  return hit_or_serve(pool, tag, stream, bytes, alignment, waiting::allowed);
}

void* try_allocate_in_pool(const pool_ref& pool, block_tag tag, CUstream stream, std::size_t bytes,
                           std::size_t alignment) {
  return hit_or_serve(pool, tag, stream, bytes, alignment, waiting::forbidden);
}

scope_ref open_scope(const pool_ref& pool, scope_ref&& parent, std::string_view name, std::size_t limit) {
  if (!pool.is_ours()) refuse_unlike_pool();
  require_driver_usable();
  return {std::move(parent), name, limit};
}

bool resize_in_pool(const pool_ref& handle, block_tag tag, CUstream stream, void*& pointer,
                    std::size_t old_bytes, std::size_t bytes) {
  pool_state& pool = state_of(handle);
  pool.require_usable();
  pool.require_awake();
  if (!pool.cache.can_resize() || std::min(old_bytes, bytes) <= largest_small_block ||
      bytes > largest_request)
    return false;
  const std::size_t before = round_up(old_bytes, granule), after = round_up(bytes, granule);
  scope_claim claim{tag, saturating_minus(after, before)};
  claim.throw_if_refused(stream, after - before);

  // To an observer it is a free and an allocation, even if the block stays as it is.
  allocation_observer* const observer = process().observer;
  const auto enter_again = [&](std::size_t now) {
    if (observer != nullptr) observer->allocated(pool.id, pointer, now, stream, tag);
  };
  if (observer != nullptr) observer->freed(pool.id, pointer, old_bytes, stream);
  bool done = false;
  try {
    done = pool.resize(stream, pointer, bytes, tag);
  } catch (const out_of_memory&) {
    enter_again(old_bytes);
    if (pool.can_overflow()) return false;  // Its copy can.
    throw;
  } catch (...) {
    enter_again(old_bytes);
    throw;
  }
  enter_again(done ? bytes : old_bytes);
  if (done) claim.use();
  if (done && after < before && tag != block_tag::none) note_tagged_free(tag, before - after);
  return done;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
