// Taking the memory from behind a map's addresses, and putting other memory there.
#pragma once

#include <unordered_map>

#include "page_map.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// While this lives, every other change of the map waits. Its calls need a context, and those for different
/// pages can run at once.
class page_exchange {
 public:
  /// One page, with all the addresses that it has.
  class item {
   public:
    page_slot& slot;

    item(page_map& map, page_slot& held) noexcept : slot{held}, map_{map} {}

    [[nodiscard]] std::uintptr_t address() const noexcept { return places_.front()->first; }

    /// No work may use it. If this throws, calling it again or `install` finishes the job.
    void evict() const CUPOOL_UNLOCKED {
      for (page_map::table::value_type* place : places_) {
        if (!place->second.is_mapped) continue;
        unmap_page({place->first, slot.size});
        place->second.is_mapped = false;
        ++map_.calls_;
      }
      slot.memory = nullptr;
    }

    /// Gives it device memory, at every address and for every reader.
    void install() const CUPOOL_UNLOCKED {
      if (!slot.memory) slot.memory = std::make_shared<page>(map_.properties_, slot.size, slot.total);
      for (page_map::table::value_type* place : places_) {
        const extent span{place->first, slot.size};
        if (!place->second.is_mapped) {
          map_page(span, slot.memory->handle);
          place->second.is_mapped = true;
          ++map_.calls_;
        }
        for (const auto& [device, allowed] : map_.readers_) set_page_access(span, device, allowed);
      }
    }

   private:
    friend page_exchange;

    page_map& map_;
    std::vector<page_map::table::value_type*> places_;
  };

  explicit page_exchange(page_map& map) CUPOOL_UNLOCKED : lock_{map.access_mutex_} {
    map.unmap_leftovers();
    std::unordered_map<const page_slot*, std::size_t> numbers;
    const mutex_lock reading{map.table_mutex_};
    for (page_map::table::value_type& place : map.table_) {
      const auto [known, is_new] = numbers.try_emplace(place.second.slot.get(), items_.size());
      if (is_new) items_.emplace_back(map, *place.second.slot);
      items_[known->second].places_.push_back(&place);
    }
  }

  [[nodiscard]] const std::vector<item>& items() const noexcept { return items_; }

 private:
  std::unique_lock<std::shared_mutex> lock_;
  std::vector<item> items_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
