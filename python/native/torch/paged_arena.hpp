// An arena for graphs and for regions, on pages.
//
// It grows at its top, so free neighbours merge. A page cannot move, since graphs name its address. But it
// can have a second address: where no free stretch has room, a *view* maps scattered free pages side by side.
// The arena's stream uses the two addresses in turn, in a graph as outside one.
#pragma once

#include "arena.hpp"

namespace cupool::python {

class paged_arena final : public arena {
 public:
  paged_arena(framework_pool& pool, region& within, const segment_label& label) noexcept
      : arena{pool, within, label}, pages_{*within.pages()} {}

  std::optional<placement> grow(std::size_t size) override {
    const std::size_t in_place = detail::round_up(size - free_at_top().size, zone);
    const std::size_t for_view = lacking_for_view(size);
    if (for_view == 0) {
      const std::vector<extent> pieces = choose_pages(size);
      if (const auto known = views_.find(key_of(pieces)); known != views_.end())
        return placement{{known->second.base, size}, pieces};
    }
    const bool prefers_view = for_view < in_place && view_bytes_ + size <= most_views_of_each_page * bytes_;
    if (!prefers_view && (add_pages(std::max(in_place, padded(size))) || add_pages(in_place))) {
      if (std::optional<placement> found = find(size, 0)) return found;
    }
    // Here also if the addresses above its top were taken, or there is no room for anything but a view.
    const std::size_t lacking = lacking_for_view(size);
    if (lacking != 0 && !add_pages(lacking)) return std::nullopt;
    const std::optional<placement> found = find(size, 0);
    return found ? found : make_view(size);
  }

  [[nodiscard]] bool can_occupy(const placement& place) const override {
    if (place.pieces.empty()) return arena::can_occupy(place);
    const auto view = views_.find(key_of(place.pieces));
    return view != views_.end() && view->second.base == place.span.base &&
           std::all_of(place.pieces.begin(), place.pieces.end(),
                       [&](extent piece) { return free_.contains(piece); });
  }

  /// To the books, a view's pages move there for as long as its block lasts.
  void occupy(const placement& place) override {
    region_.count_live(signed_size(place.span.size));
    if (place.pieces.empty()) return arena::occupy(place);
    for (const extent piece : place.pieces) {
      free_.remove(piece);
      pool_.books().remove_arena_segment(piece);
    }
    pool_.books().add_arena_segment(view_under(place), label_);
    occupied_views_.insert(place.span.base);
  }

  void vacate(const placement& place) override {
    region_.count_live(-signed_size(place.span.size));
    if (place.pieces.empty()) return free_.add(place.span, everywhere);
    occupied_views_.erase(place.span.base);
    pool_.books().remove_arena_segment(view_under(place));
    for (const extent piece : place.pieces) enter(piece);
  }

  [[nodiscard]] bool has_idle() const override { return !choose_pages(1).empty(); }

  void release_idle() override {
    for (auto next = views_.begin(); next != views_.end();) {
      const auto view = next++;
      if (occupied_views_.count(view->second.base) != 0) continue;
      pages_.unmap(view->second);
      view_bytes_ -= view->second.size;
      views_.erase(view);
    }
    for (const extent piece : choose_pages(SIZE_MAX)) {
      free_.remove(piece);
      pool_.books().remove_arena_segment(piece);
      pages_.unmap(piece);
      region_.discharge(piece.size, label_);
      bytes_ -= piece.size;
    }
  }

  [[nodiscard]] bool empty() const noexcept override { return bytes_ == 0; }

 private:
  using view_key = std::vector<std::pair<std::uintptr_t, std::size_t>>;

  static constexpr std::size_t zone = detail::zone;
  static constexpr extent everywhere{0, SIZE_MAX};
  /// The driver's cost goes by the number of pages. But a view, and a release, can use only whole ones.
  static constexpr std::size_t largest_page = 32 * detail::mebibyte;
  /// Lesser growth is padded to this part of the arena, up to the page size of PyTorch's expandable segments.
  static constexpr std::size_t steps_in_growth = 8, largest_padded_page = 20 * detail::mebibyte;
  /// Mapping takes about 35 microseconds a page. Beyond this many views on average, it grows instead.
  static constexpr std::size_t most_views_of_each_page = 8;

  static view_key key_of(const std::vector<extent>& pieces) {
    view_key key;
    for (const extent piece : pieces) key.emplace_back(piece.base, piece.size);
    return key;
  }

  static extent view_under(const placement& place) noexcept {
    return {place.span.base, detail::page_order{place.pieces}.bytes()};
  }

  /// For several blocks of that size, or else zero.
  [[nodiscard]] std::size_t padded(std::size_t size) const noexcept {
    const std::size_t blocks = std::min(bytes_ / steps_in_growth, largest_padded_page) / size;
    return blocks > 1 ? detail::round_up(blocks * size, zone) : 0;
  }

  [[nodiscard]] std::size_t lacking_for_view(std::size_t size) const {
    return detail::saturating_minus(detail::round_up(size, zone),
                                    detail::page_order{choose_pages(size)}.bytes());
  }

  [[nodiscard]] extent free_at_top() const noexcept { return top_ != 0 ? free_.around(top_ - 1) : extent{}; }

  /// Whole free pages, until they make `enough`. The smallest stretches go first, since they are of the least
  /// use.
  [[nodiscard]] std::vector<extent> choose_pages(std::size_t enough) const {
    std::vector<extent> chosen;
    const auto& stretches = free_.by_size();
    for (auto next = stretches.lower_bound({zone}); next != stretches.end() && enough != 0; ++next) {
      const extent piece = pages_.whole_pages_in(next->span(), enough);
      enough = detail::saturating_minus(enough, piece.size);
      if (piece.size != 0) chosen.push_back(piece);
    }
    return chosen;
  }

  void enter(extent pages) {
    free_.add(pages, everywhere);
    pool_.books().add_arena_segment(pages, label_);
  }

  /// Maps them from `wanted` if those addresses are free. Zero if there is no room.
  std::uintptr_t map(std::uintptr_t wanted, const detail::page_order& order) {
    const std::size_t bytes = order.bytes();
    if (!pages_.could_ever_hold(bytes)) return 0;
    const detail::context_scope scope{pool_.pool().service().context()};
    const std::uintptr_t base = pages_.addresses.claim_there_or_anywhere({wanted, bytes});
    return base != 0 && pages_.fill(base, order) ? base : 0;
  }

  bool add_pages(std::size_t bytes) {
    const std::uintptr_t base = charged(bytes, [&] { return map(top_, {{}, bytes, largest_page}); });
    if (base == 0) return false;
    enter({base, bytes});
    bytes_ += bytes;
    top_ = base + bytes;
    return true;
  }

  std::optional<placement> make_view(std::size_t size) {
    const std::vector<extent> pieces = choose_pages(size);
    const std::size_t whole = detail::page_order{pieces}.bytes();
    auto view = views_.find(key_of(pieces));
    if (view == views_.end()) {
      const std::uintptr_t base = map(top_of_views_, {pieces});
      if (base == 0) return std::nullopt;
      view = views_.emplace(key_of(pieces), extent{base, whole}).first;
      view_bytes_ += whole;
      top_of_views_ = base + whole;
    }
    return placement{{view->second.base, size}, pieces};
  }

  detail::page_map& pages_;
  std::size_t bytes_ = 0, view_bytes_ = 0;
  std::uintptr_t top_ = 0, top_of_views_ = 0;
  std::map<view_key, extent> views_;  ///< A later capture of the same work finds its views here.
  std::set<std::uintptr_t> occupied_views_;
};

}  // namespace cupool::python
