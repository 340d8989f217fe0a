// Arenas whose segments neither grow nor merge.
#pragma once

#include <src/driver/plain_calls.hpp>

#include "arena.hpp"

namespace cupool::python {

/// Symmetric memory needs every rank to choose the same block, and to release its segments in the same order.
/// Addresses differ between ranks, so both go by the order in which the segments were made.
class segmented_arena : public arena {
 public:
  using arena::arena;

  void vacate(const placement& place) override {
    const auto& [base, segment] = *entry_around(segments_, place.span.base);
    free_.add(place.span, {base, segment.size}, segment.rank);
  }

  [[nodiscard]] bool has_idle() const override {
    return std::any_of(segments_.begin(), segments_.end(),
                       [&](const auto& entry) { return free_.contains(entry.second.span()); });
  }

  void release_idle() override {
    std::map<std::uint64_t, extent> idle;
    for (const auto& [base, segment] : segments_) {
      if (free_.contains(segment.span())) idle.emplace(segment.rank, segment.span());
    }
    for (const auto& [rank, span] : idle) {
      free_.remove(span);
      segments_.erase(span.base);
      pool_.books().remove_arena_segment(span);  // NCCL deregisters it here.
      release(span);
    }
  }

  [[nodiscard]] bool empty() const noexcept override { return segments_.empty(); }

 protected:
  /// Zero if there is no room.
  virtual std::uintptr_t acquire(std::size_t bytes) = 0;
  virtual void release(extent span) = 0;

  bool add_segment(std::size_t bytes) {
    const std::uintptr_t base = acquire(bytes);
    if (base == 0) return false;
    const extent span{base, bytes};
    segments_.emplace(base, free_ranges::stretch{bytes, ++segments_made_, base});
    free_.add(span, span, segments_made_);
    pool_.books().add_arena_segment(span, label_);
    return true;
  }

 private:
  std::map<std::uintptr_t, free_ranges::stretch> segments_;
  std::uint64_t segments_made_ = 0;
};

/// Its segments come from `cudaMalloc` or from the user's allocator, so they can be registered with NCCL.
class fixed_arena final : public segmented_arena {
 public:
  /// Without `splits`, a block has all of its segment.
  fixed_arena(framework_pool& pool, region& within, const segment_label& label,
              std::shared_ptr<segment_source> source, bool splits) noexcept
      : segmented_arena{pool, within, label}, source_{std::move(source)}, splits_{splits} {}

  [[nodiscard]] std::optional<placement> find(std::size_t size, std::uintptr_t address) const override {
    std::optional<placement> found = segmented_arena::find(size, address);
    if (found && !splits_) found->span.size = free_.around(found->span.base).end() - found->span.base;
    return found;
  }

  std::optional<placement> grow(std::size_t size) override {
    const std::size_t exact = detail::round_up(size, detail::zone);
    if (!label_.small && size < largest_padded_block && add_segment(padded_segment)) return find(size, 0);
    return add_segment(exact) ? find(size, 0) : std::nullopt;
  }

 private:
  /// PyTorch's own sizes. Each segment costs a call to the user's allocator, and often a registration.
  static constexpr std::size_t largest_padded_block = 10 * detail::mebibyte,
                               padded_segment = 20 * detail::mebibyte;

  std::uintptr_t acquire(std::size_t bytes) override {
    return charged(bytes, [&] {
      const detail::context_scope scope{pool_.pool().service().context()};
      return address_of(source_->allocate(bytes));
    });
  }

  void release(extent span) override {
    region_.discharge(span.size, label_);
    const detail::context_scope scope{pool_.pool().service().context()};
    source_->release(pointer_to(span.base));
  }

  const std::shared_ptr<segment_source> source_;
  const bool splits_;
};

}  // namespace cupool::python
