// The memory of one private pool for one stream and one size of block, and its kind that has fixed segments.
#pragma once

#include <src/driver/plain_calls.hpp>

#include "../frameworks/free_ranges.hpp"
#include "../frameworks/reports.hpp"
#include "region.hpp"

namespace cupool::python {

/// Where a block lies.
struct placement {
  extent span;
  /// For a block in a view: the arena's own addresses of the pages under it.
  std::vector<extent> pieces{};
};

/// Only its stream uses it, so a free block can be reused at once. Its addresses stay valid until
/// `release_idle`, since graphs name them. Needs the lock of `private_pools`.
class arena {
 public:
  arena(framework_pool& pool, region& within, const segment_label& label) noexcept
      : pool_{pool}, region_{within}, label_{label} {}
  virtual ~arena() = default;

  /// In what it has, at `address` unless that is zero.
  [[nodiscard]] virtual std::optional<placement> find(std::size_t size, std::uintptr_t address) const {
    const extent wanted{address != 0 ? address : free_.best_fit(size).base, size};
    return free_.contains(wanted) ? std::optional{placement{wanted}} : std::nullopt;
  }

  /// For a size that `find` cannot serve. Empty if there is no room.
  virtual std::optional<placement> grow(std::size_t size) = 0;

  [[nodiscard]] virtual bool can_occupy(const placement& place) const { return free_.contains(place.span); }
  virtual void occupy(const placement& place) { free_.remove(place.span); }
  virtual void vacate(const placement& place) = 0;

  [[nodiscard]] virtual bool has_idle() const = 0;
  /// No work may still use its free memory, and no graph may name it.
  virtual void release_idle() = 0;
  [[nodiscard]] virtual bool empty() const noexcept = 0;

 protected:
  /// Counts `bytes` against the pool's limit if `acquire` then gives an address, which it returns.
  template <class Acquire>
  std::uintptr_t charged(std::size_t bytes, Acquire acquire) {
    if (!region_.charge(bytes, label_)) return 0;
    try {
      const std::uintptr_t base = acquire();
      if (base == 0) region_.discharge(bytes, label_);
      return base;
    } catch (...) {
      region_.discharge(bytes, label_);
      throw;
    }
  }

  framework_pool& pool_;
  region& region_;
  const segment_label label_;
  free_ranges free_;
};

/// Its segments come from `cudaMalloc` or from the user's allocator, so they can be registered with NCCL.
///
/// Symmetric memory needs every rank to choose the same block, and to release its segments in the same order.
/// Addresses differ between ranks, so both go by the order in which the segments were made.
class fixed_arena final : public arena {
 public:
  /// Without `splits`, a block has all of its segment.
  fixed_arena(framework_pool& pool, region& within, const segment_label& label,
              std::shared_ptr<segment_source> source, bool splits) noexcept
      : arena{pool, within, label}, source_{std::move(source)}, splits_{splits} {}

  [[nodiscard]] std::optional<placement> find(std::size_t size, std::uintptr_t address) const override {
    std::optional<placement> found = arena::find(size, address);
    if (found && !splits_) found->span.size = free_.around(found->span.base).end() - found->span.base;
    return found;
  }

  std::optional<placement> grow(std::size_t size) override {
    const std::size_t exact = detail::round_up(size, detail::zone);
    if (!label_.small && size < largest_padded_block && add_segment(padded_segment)) return find(size, 0);
    return add_segment(exact) ? find(size, 0) : std::nullopt;
  }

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
      region_.discharge(span.size, label_);
      const detail::context_scope scope{pool_.pool().service().context()};
      source_->release(pointer_to(span.base));
    }
  }

  [[nodiscard]] bool empty() const noexcept override { return segments_.empty(); }

 private:
  /// PyTorch's own sizes. Each segment costs a call to the user's allocator, and often a registration.
  static constexpr std::size_t largest_padded_block = 10 * detail::mebibyte,
                               padded_segment = 20 * detail::mebibyte;

  bool add_segment(std::size_t bytes) {
    const std::uintptr_t base = charged(bytes, [&] {
      const detail::context_scope scope{pool_.pool().service().context()};
      return address_of(source_->allocate(bytes));
    });
    if (base == 0) return false;
    const extent span{base, bytes};
    segments_.emplace(base, free_ranges::stretch{bytes, ++segments_made_, base});
    free_.add(span, span, segments_made_);
    pool_.books().add_arena_segment(span, label_);
    return true;
  }

  const std::shared_ptr<segment_source> source_;
  const bool splits_;
  std::map<std::uintptr_t, free_ranges::stretch> segments_;
  std::uint64_t segments_made_ = 0;
};

}  // namespace cupool::python
