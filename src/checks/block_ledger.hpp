// The blocks that a checker has from its keeper, live or freed. It calls no CUDA.
#pragma once

#include <cupool/snapshot.hpp>
#include <map>

#include "quarantine.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class block_ledger {
 public:
  using block_map = std::map<std::uintptr_t, block_ptr>;

  explicit block_ledger(std::size_t quarantine_size) noexcept
      : small_{quarantine_size / 8}, large_{quarantine_size - quarantine_size / 8} {}

  /// By their bases.
  [[nodiscard]] const block_map& all() const noexcept { return blocks_; }
  [[nodiscard]] std::uint64_t last_serial() const noexcept { return serial_; }

  /// Small blocks have one of their own, so that a few large ones do not push them all out.
  [[nodiscard]] quarantine& quarantine_for(const checked_block& like) noexcept {
    return like.is_small() ? small_ : large_;
  }

  /// `test` needs no lock.
  [[nodiscard]] bool any(bool (quarantine::*test)() const noexcept) const noexcept {
    return (small_.*test)() || (large_.*test)();
  }

  block_list take_excess() {
    block_list leaving;
    large_.take_excess(leaving, quarantine::newest::goes);
    small_.take_excess(leaving, quarantine::newest::goes);
    return leaving;
  }

  block_list empty_quarantines() {
    block_list leaving;
    large_.take_all(leaving);
    small_.take_all(leaving);
    return leaving;
  }

  void add_live(const block_ptr& block) {
    if (!std::exchange(blocks_[block->base], block)) taken_ += taken_size(*block);  // Or it replaces a spare.
    // A resized block keeps its number.
    if (block->serial == 0) block->serial = ++serial_;
    peak_ = std::max(peak_, live_ += counted_size(*block));
  }

  void mark_freed(checked_block& block) noexcept {
    block.is_live = false;
    live_ -= counted_size(block);
  }

  void remove(const checked_block& block) noexcept {
    if (blocks_.erase(block.base) != 0) taken_ -= taken_size(block);
  }

  /// For blocks whose memory has gone.
  void clear() {
    empty_quarantines();
    blocks_.clear();
    live_ = taken_ = 0;
  }

  [[nodiscard]] bool spans(const void* pointer) const noexcept { return around(pointer) != nullptr; }

  /// Null unless `pointer` lies in a live block. As in any pool, that ends at a multiple of the granule.
  [[nodiscard]] block_ptr live_around(const void* pointer) const noexcept {
    const block_ptr* const found = around(pointer);
    if (found == nullptr || !(*found)->is_live) return nullptr;
    return reinterpret_cast<std::uintptr_t>(pointer) - (*found)->address < counted_size(**found) ? *found
                                                                                                 : nullptr;
  }

  [[nodiscard]] block_ptr live_at(const void* pointer) const noexcept {
    block_ptr found = live_around(pointer);
    return found && found->pointer() == pointer ? found : nullptr;
  }

  void reset_peak() noexcept { peak_ = live_; }

  /// Guards and quarantined blocks count as cached.
  void amend(pool_statistics& figures, bool sees_all_blocks) const noexcept {
    const std::size_t live = live_ + (sees_all_blocks ? 0 : saturating_minus(figures.live_bytes, taken_));
    const std::size_t idle_on_host = saturating_minus(figures.host_bytes, live);
    figures.cached_bytes = saturating_minus(figures.cached_bytes + figures.live_bytes, live + idle_on_host);
    figures.live_bytes = live;
    figures.allocations = std::max(figures.allocations, serial_);
    figures.peak_live_bytes = std::max(peak_, live);
    figures.host_bytes -= idle_on_host;
  }

  /// Guards show as free, and quarantined blocks as pending.
  void amend(segment_info& segment) const {
    // An uncached segment lists only its block, and not the padding for its alignment.
    const bool lists_gaps = !segment.blocks.empty() &&
                            static_cast<char*>(segment.blocks.back().address) + segment.blocks.back().size ==
                                static_cast<char*>(segment.address) + segment.size;
    std::vector<block_info> parts;
    const auto add = [&](block_info part) {
      if (part.state == block_state::free && !parts.empty() && parts.back().state == block_state::free) {
        parts.back().size += part.size;
      } else if (part.size != 0) {
        parts.push_back(std::move(part));
      }
    };
    for (const block_info& outer : segment.blocks) {
      const auto found = blocks_.find(reinterpret_cast<std::uintptr_t>(outer.address));
      if (outer.state != block_state::live || found == blocks_.end() ||
          found->second->outer_bytes() > outer.size) {
        add(outer);
      } else if (const checked_block& block = *found->second; !block.is_live) {
        add({outer.address, outer.size, block_state::pending, outer.stream});
      } else {
        const std::size_t front = block.address - block.base, size = counted_size(block);
        if (lists_gaps) add({outer.address, front, block_state::free, outer.stream});
        add({block.pointer(), size, block_state::live, outer.stream, block.scope,
             std::min(outer.host_bytes, size)});
        if (lists_gaps)
          add({reinterpret_cast<void*>(block.address + size), outer.size - front - size, block_state::free,
               outer.stream});
      }
    }
    segment.blocks = std::move(parts);
  }

  static std::size_t counted_size(const checked_block& block) noexcept {
    return round_up(block.bytes, granule);
  }

 private:
  static std::size_t taken_size(const checked_block& block) noexcept {
    return round_up(block.outer_bytes(), granule);
  }

  const block_ptr* around(const void* pointer) const noexcept {
    const auto address = reinterpret_cast<std::uintptr_t>(pointer);
    const auto after = blocks_.upper_bound(address);
    if (after == blocks_.begin()) return nullptr;
    const block_ptr& found = std::prev(after)->second;
    return address - found->base < taken_size(*found) ? &found : nullptr;
  }

  block_map blocks_;
  quarantine small_, large_;
  std::uint64_t serial_ = 0;
  std::size_t live_ = 0, peak_ = 0;
  std::size_t taken_ = 0;  ///< From the keeper.
};

}  // namespace detail
CUPOOL_END_NAMESPACE
