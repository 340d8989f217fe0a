// An arena whose segments have host pages on top. Only a request that has found no room elsewhere comes here,
// so its free memory serves no other.
#pragma once

#include "fixed_arena.hpp"

namespace cupool::python {

/// For a region that has pages. Only the device pages count against the limit, and sleep.
class overflow_arena final : public segmented_arena, overflow_holder {
 public:
  overflow_arena(framework_pool& pool, region& within, const segment_label& label)
      : segmented_arena{pool, within, label}, source_{*pool.pool().overflow()}, pages_{*within.pages()} {
    within.overflow_holders.insert(this);
  }
  overflow_arena(const overflow_arena&) = delete;
  overflow_arena& operator=(const overflow_arena&) = delete;
  ~overflow_arena() override { region_.overflow_holders.erase(this); }

  std::optional<placement> grow(std::size_t size) override {
    return add_segment(detail::round_up(size, detail::zone)) ? find(size, 0) : std::nullopt;
  }

  void occupy(const placement& place) override {
    live_.emplace(place.span.base, place.span);
    region_.count_live(signed_size(place.span.size));
    segmented_arena::occupy(place);
  }

  void vacate(const placement& place) override {
    live_.erase(place.span.base);
    region_.count_live(-signed_size(place.span.size));
    segmented_arena::vacate(place);
  }

  void add_overflow_to(absent_bytes& sum) const noexcept override {
    for (const auto& [end, bytes] : host_bytes_) sum.reserved += bytes;
    for (const auto& [base, span] : live_) {
      const auto& [end, bytes] = *host_bytes_.upper_bound(base);
      const std::size_t on_host = std::min(span.size, detail::saturating_minus(span.end(), end - bytes));
      sum.live += on_host;
      sum.on_host += on_host;
    }
  }

  void move_to_device() override {
    for (auto& entry : host_bytes_) {
      while (entry.second != 0) {
        const extent page = pages_.page_at(entry.first - entry.second);
        if (charged(page.size, [&] { return source_.move_in(pages_, page.base, page.size); }) == 0) break;
        entry.second -= page.size;
        pool_.books().count_off_device(-signed_size(page.size));
      }
    }
  }

 private:
  std::uintptr_t acquire(std::size_t bytes) override {
    const std::size_t room = std::min(bytes, pool_.pool().room() / detail::zone * detail::zone);
    detail::overflow_mapper::mapped made;
    if (charged(room, [&] { return (made = source_.map_in(pages_, bytes, room)).base; }) == 0) return 0;
    region_.discharge(room - (bytes - made.host_bytes), label_);  // The card may have had less.
    host_bytes_.emplace(made.base + bytes, made.host_bytes);
    pool_.books().count_off_device(signed_size(made.host_bytes));
    return made.base;
  }

  void release(extent span) override {
    const std::size_t on_host = host_bytes_.extract(span.end()).mapped();
    pages_.unmap(span);
    pool_.books().count_off_device(-signed_size(on_host));
    region_.discharge(span.size - on_host, label_);
  }

  detail::overflow_pages& source_;
  detail::page_map& pages_;
  std::map<std::uintptr_t, std::size_t> host_bytes_;  ///< Of each segment, by its end.
  std::map<std::uintptr_t, extent> live_;
};

}  // namespace cupool::python
