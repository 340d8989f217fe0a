// Address ranges, physical pages, and the mappings between them.
#pragma once

#include <cuda.h>

#include <map>
#include <memory>
#include <optional>
#include <simulator/access_list.hpp>
#include <simulator/order.hpp>
#include <simulator/range_map.hpp>
#include <vector>

namespace cupool::simulator {

/// Lasts while it has a handle or a mapping.
struct page {
  page(int on, range where, std::size_t& counter) : device{on}, physical{where}, total{counter} {
    total += physical.size();
  }
  page(const page&) = delete;
  page& operator=(const page&) = delete;
  ~page() { total -= physical.size(); }

  const int device;
  const range physical;  ///< No other page ever has these addresses, and no program sees them.
  std::size_t& total;
  bool decompresses = false;
  bool shareable = false;
  bool is_on_host = false;  ///< Its `device` then means nothing.
};

struct mapping {
  std::shared_ptr<page> target;
  access_list access{};
  clock uses{};             ///< The work that has named this address of the page.
  bool has_writer = false;  ///< Any device was given full access.

  [[nodiscard]] bool is_open() const {
    return target->is_on_host ? has_writer : access.of(target->device) == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  }
};

struct virtual_memory {
  static constexpr std::size_t granularity = std::size_t{2} << 20;

  std::map<int, std::size_t> bytes;  ///< By device.
  std::size_t host_bytes = 0;
  std::map<std::uintptr_t, std::uintptr_t> ranges;  ///< From start to end.
  std::map<CUmemGenericAllocationHandle, std::shared_ptr<page>> handles;
  std::map<std::uintptr_t, mapping> mappings;
  std::vector<std::weak_ptr<page>> exported;  ///< A descriptor is a file that has an index here.
  /// Both lie above every pool's addresses.
  std::uintptr_t next_range = std::uintptr_t{1} << 61, next_physical = std::uintptr_t{1} << 62;

  [[nodiscard]] std::size_t bytes_on(int device) const {
    return bytes.count(device) != 0 ? bytes.at(device) : 0;
  }

  [[nodiscard]] bool is_in_one_range(range where) const {
    const auto after = ranges.upper_bound(where.begin);
    return after != ranges.begin() && where.end <= std::prev(after)->second;
  }
  [[nodiscard]] bool is_reserved(std::uintptr_t address) const {
    return is_in_one_range({address, address + 1});
  }

  /// Visits each mapping that overlaps `where`, with its addresses.
  template <class Visit>
  void for_each(range where, Visit visit) {
    auto entry = mappings.upper_bound(where.begin);
    if (entry != mappings.begin()) --entry;
    for (; entry != mappings.end() && entry->first < where.end; ++entry) {
      const range mapped{entry->first, entry->first + entry->second.target->physical.size()};
      if (mapped.end > where.begin) visit(mapped, entry->second);
    }
  }

  [[nodiscard]] bool is_whole_mappings(range where) {
    std::uintptr_t next = where.begin;
    for_each(where, [&](range mapped, const mapping&) { next = mapped.begin == next ? mapped.end : 0; });
    return next == where.end && is_in_one_range(where);
  }

  /// Empty unless all of `where` is mapped, and open to its own device.
  [[nodiscard]] std::optional<std::vector<range>> translate(range where) {
    std::vector<range> pieces;
    std::size_t found = 0;
    for_each(where, [&](range mapped, const mapping& item) {
      if (!item.is_open()) return;
      const std::uintptr_t shift = item.target->physical.begin - mapped.begin;
      const range piece{std::max(where.begin, mapped.begin) + shift, std::min(where.end, mapped.end) + shift};
      found += piece.size();
      if (pieces.empty() || pieces.back().end != piece.begin) return pieces.push_back(piece);
      pieces.back().end = piece.end;
    });
    return found == where.size() && is_in_one_range(where) ? std::optional{pieces} : std::nullopt;
  }

  void note_use(range where, const work& done) {
    for_each(where, [&](range, mapping& item) { item.uses.add(done); });
  }
};

}  // namespace cupool::simulator
