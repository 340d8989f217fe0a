// A scope's books: its live bytes and its limit, inside those of its ancestors.
#pragma once

#include <algorithm>
#include <atomic>
#include <cupool/detail/base/block_tag.hpp>
#include <cupool/detail/base/sizes.hpp>
#include <mutex>
#include <optional>
#include <string>

#include "label.hpp"
#include "patient_lock.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Thread-safe, and never blocks. A whole tree of scopes has one lock, its root's. So a request counts in all
/// its ancestors or in none, for one atomic exchange. It may be taken under a heap's lock.
class alignas(64) scope {
 public:
  struct refusal {
    const scope* by;
    std::size_t taken;  ///< Live, or claimed.
    std::size_t limit;
  };

  /// Before anyone else knows of it. It then has one handle, and has taken over one of its parent's.
  void open(block_tag tag, scope* parent, std::string_view name, std::size_t limit) {
    name_ = name.empty() ? "unnamed" : name;
    label_.clear();
    if (parent != nullptr) (label_ += parent->label_) += '/';
    append_to_label(label_, name_);
    tag_ = tag;
    parent_ = parent;
    tree_lock_ = parent != nullptr ? parent->tree_lock_ : &own_lock_;
    has_handles_ = true;
    handles_.store(1, relaxed);
    peak_.store(0, relaxed);
    limit_.store(limit, relaxed);
  }

  [[nodiscard]] block_tag tag() const noexcept { return tag_; }
  [[nodiscard]] scope* parent() const noexcept { return parent_; }
  [[nodiscard]] const std::string& name() const noexcept { return name_; }
  [[nodiscard]] const std::string& label() const noexcept { return label_; }
  [[nodiscard]] std::size_t live() const noexcept { return live_.load(relaxed); }
  [[nodiscard]] std::size_t peak() const noexcept { return peak_.load(relaxed); }
  [[nodiscard]] std::size_t limit() const noexcept { return limit_.load(relaxed); }
  void set_limit(std::size_t bytes) noexcept { limit_.store(bytes, relaxed); }

  /// If `size` fits, runs `take`, which must not block, and counts the block that it gives.
  template <class Take>
  CUPOOL_INLINE auto count_if_taken(std::size_t size, Take take) -> decltype(take()) {
    const std::lock_guard lock{*tree_lock_};
    auto* const taken = first_without_room(size) == nullptr ? take() : nullptr;
    if (taken != nullptr) add(size);
    return taken;
  }

  /// Keeps room for a request that may take long, and may fail. Unless it is refused, `end_claim` must
  /// follow.
  std::optional<refusal> claim(std::size_t size) noexcept {
    const std::lock_guard lock{*tree_lock_};
    if (const scope* const full = first_without_room(size))
      return refusal{full, full->live() + full->claimed_, full->limit()};
    for (scope* level = this; level != nullptr; level = level->parent_) level->claimed_ += size;
    return std::nullopt;
  }

  /// `used` of the claimed bytes become live.
  void end_claim(std::size_t size, std::size_t used) noexcept {
    const std::lock_guard lock{*tree_lock_};
    for (scope* level = this; level != nullptr; level = level->parent_) level->claimed_ -= size;
    add(used);
  }

  void add_handle() noexcept { handles_.fetch_add(1, relaxed); }

  // These two say whether it has ended: it has neither a handle nor a live block.

  [[nodiscard]] bool remove(std::size_t size) noexcept {
    const std::lock_guard lock{*tree_lock_};
    for (scope* level = this; level != nullptr; level = level->parent_)
      level->live_.store(level->live() - size, relaxed);
    return !has_handles_ && live() == 0;
  }

  [[nodiscard]] bool drop_handle() noexcept {
    if (handles_.fetch_sub(1, std::memory_order_acq_rel) != 1) return false;
    const std::lock_guard lock{*tree_lock_};
    has_handles_ = false;
    return live() == 0;
  }

 private:
  static constexpr std::memory_order relaxed = std::memory_order_relaxed;

  [[nodiscard]] CUPOOL_INLINE const scope* first_without_room(std::size_t size) const noexcept {
    for (const scope* level = this; level != nullptr; level = level->parent_) {
      const std::size_t most = level->limit();
      if (most != SIZE_MAX && size > saturating_minus(most, level->live() + level->claimed_)) return level;
    }
    return nullptr;
  }

  CUPOOL_INLINE void add(std::size_t size) noexcept {
    for (scope* level = this; level != nullptr; level = level->parent_) {
      const std::size_t now = level->live() + size;
      if (now > level->peak()) level->peak_.store(now, relaxed);
      level->live_.store(now, relaxed);
    }
  }

  // A call touches only these, which share a cache line. The tree's lock guards changes of the first four.
  std::atomic<std::size_t> live_{0}, peak_{0};
  std::size_t claimed_ = 0;
  bool has_handles_ = false;
  patient_lock own_lock_;
  block_tag tag_ = block_tag::none;
  std::atomic<std::size_t> limit_{SIZE_MAX};
  scope* parent_ = nullptr;
  patient_lock* tree_lock_ = &own_lock_;

  alignas(64) std::atomic<std::size_t> handles_{0};
  alignas(64) std::string name_;
  std::string label_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
