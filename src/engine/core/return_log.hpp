// The segments that went back to the source on a stream, and whose work may not have ended.
//
// The driver's pool grows rather than give them to another stream, up to the limit that it was made with.
// Under any other limit, and in a managed pool, the engine must leave room for them itself.
#pragma once

#include <algorithm>
#include <deque>

#include "../../order/stream_heap.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class return_log {
 public:
  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }

  void add(stream_heap& via, extent span) noexcept CUPOOL_LOCKED try {
    if (entries_.size() >= next_tidying_) forget_finished();
    entries_.push_back({&via, via.epoch(), span});
    bytes_ += span.size;
    // The source joins one stream's neighbours too.
    extent& added = entries_.back().span;
    for (auto one = recent(); one != entries_.end() - 1; ++one) {
      if (one->via != &via || one->has_finished() ||
          !(touches(one->span, added) || touches(added, one->span)))
        continue;
      added = {std::min(added.base, one->span.base), added.size + std::exchange(one->span.size, 0)};
    }
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the source may then grow by that much.
  }

  /// If the heap's stream has just returned `size` bytes in one piece, the source will give it those.
  bool take_back(const stream_heap& via, std::size_t size) noexcept {
    const auto found = std::find_if(
        recent(), entries_.end(), [&](const entry& one) { return one.via == &via && one.span.size >= size; });
    if (found == entries_.end()) return false;
    found->span = {found->span.base + size, found->span.size - size};
    bytes_ -= size;
    return true;
  }

  /// Drops those whose fences have completed.
  void poll() noexcept CUPOOL_LOCKED {
    const stream_heap* polled = nullptr;
    for (const entry& one : entries_) {
      if (!one.has_finished() && std::exchange(polled, one.via) != one.via) poll_fences(*one.via);
    }
    forget_finished();
  }

 private:
  /// Enough for the last few returns of each of several busy streams.
  static constexpr std::size_t entries_searched = 64;

  struct entry {
    stream_heap* via;
    std::uint64_t epoch;
    extent span;

    [[nodiscard]] bool has_finished() const noexcept CUPOOL_LOCKED {
      return span.size == 0 || epoch <= via->finished_epoch();
    }
  };

  [[nodiscard]] std::deque<entry>::iterator recent() noexcept {
    return entries_.end() - static_cast<std::ptrdiff_t>(std::min(entries_.size(), entries_searched));
  }

  /// The source pads its allocations.
  static bool touches(extent lower, extent upper) noexcept { return upper.base - lower.end() <= granule; }

  void forget_finished() noexcept CUPOOL_LOCKED {
    auto kept = entries_.begin();
    for (const entry& one : entries_) {
      if (one.has_finished()) {
        bytes_ -= one.span.size;
      } else {
        *kept++ = one;
      }
    }
    entries_.erase(kept, entries_.end());
    next_tidying_ = 2 * entries_.size() + entries_searched;
  }

  std::deque<entry> entries_;
  std::size_t bytes_ = 0;
  std::size_t next_tidying_ = 0;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
