// Where new pages go, and how large they are. Small segments, medium blocks and large ones each grow in a
// district of addresses of their own, since one live block keeps all of its page.
#pragma once

#include <algorithm>
#include <array>

#include "../supply/run_request.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// The largest power of two that is at most `bytes`, within the bounds on a page.
constexpr std::size_t page_size_within(std::size_t bytes) noexcept {
  std::size_t size = zone;
  while (size < largest_page && 2 * size <= bytes) size *= 2;
  return size;
}

inline std::size_t largest_page_of(const cache_core& cache) noexcept CUPOOL_LOCKED {
  return page_size_within(std::min(cache.store.capacity, cache.store.threshold) / pages_in_capacity);
}

class districts {
 public:
  /// The large blocks have all addresses that the others have not.
  enum name { small, medium, large };

  static name of(const run_request& wanted) noexcept CUPOOL_LOCKED {
    if (wanted.kind() == segment_kind::small) return small;
    return wanted.grown == nullptr && wanted.size <= largest_medium_block ? medium : large;
  }

  /// Of the memory that ends at `end`, and so of a hole that starts there.
  [[nodiscard]] name below(std::uintptr_t end) const noexcept {
    for (const name which : {small, medium}) {
      if (end - 1 - all_[which].span.base < all_[which].span.size) return which;
    }
    return large;
  }

  /// The driver's cost goes by the number of pages, so they grow with all that their district has ever
  /// mapped.
  std::size_t page_size(const run_request& wanted, std::size_t new_bytes,
                        std::size_t pool_bytes) noexcept CUPOOL_LOCKED {
    largest_request_ = std::max(largest_request_, wanted.size);
    const bool has_many_gaps =
        of(wanted) == large && pool_bytes < modest_pool && pool_bytes / few_blocks > largest_request_;
    return std::min(page_size_within((all_[of(wanted)].created + new_bytes) / steps_in_growth),
                    has_many_gaps ? largest_page / 2 : largest_page);
  }

  [[nodiscard]] std::size_t page_size_in_haste(const run_request& wanted,
                                               std::size_t new_bytes) const noexcept CUPOOL_LOCKED {
    return page_size_within(all_[of(wanted)].created + new_bytes);
  }

  /// Most pools need few small segments, so their pages start small again after a trim.
  void note_trim() noexcept { all_[small].created = 0; }

  [[nodiscard]] placement::fit judge(name asking, const block& roomy) const noexcept {
    for (const name other : {small, medium, large}) {
      const extent rest = all_[other].rest;
      if (other != asking && roomy.span().end() == rest.end() && roomy.address >= rest.base)
        return placement::fit::never;
    }
    const bool is_small = below(roomy.span().end()) == small;
    return is_small == (asking == small) ? placement::fit::good : placement::fit::at_a_pinch;
  }

  /// Pages are about to be mapped at `span`. Their request needs them up to `needed_end`.
  void note_mapping(name which, extent span, std::uintptr_t needed_end, std::size_t new_bytes) noexcept {
    for (district& other : all_) {
      if (&other != &all_[which] && other.span.base < span.end() && span.base < other.span.end())
        other.span = other.rest = {};
    }
    district& own = all_[which];
    own.created += new_bytes;
    own.rest = {needed_end, span.end() - needed_end};
    if (which == large) return;
    const std::uintptr_t base = below(span.base) == which ? own.span.base : span.base;
    own.span = {base, std::max(span.end(), base == own.span.base ? own.span.end() : 0) - base};
  }

 private:
  struct district {
    extent span;
    extent rest;  ///< What its last request left of its last page.
    std::size_t created = 0;
  };

  std::array<district, 3> all_;
  std::size_t largest_request_ = 0;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
