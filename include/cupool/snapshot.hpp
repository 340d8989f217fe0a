// A picture of a pool at one moment, and its printed forms.
#pragma once

#include <driver_types.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cupool/detail/abi.hpp>
#include <map>
#include <ostream>
#include <string>
#include <vector>

CUPOOL_BEGIN_NAMESPACE

enum class block_state {
  live,
  free,
  pending,  ///< Freed, but held back for another stream, a graph or another process.
};

enum class segment_owner { stream, synchronous, graph, none };

struct block_info {
  void* address;
  std::size_t size;
  block_state state;
  cudaStream_t stream;  ///< Its segment's.
};

/// One allocation from the driver pool.
struct segment_info {
  void* address;
  std::size_t size;
  segment_owner owner;
  cudaStream_t stream;  ///< The stream that it serves, or null. Only a label: the stream may be gone.
  std::vector<block_info> blocks;
};

namespace detail {

inline std::string readable_size(std::size_t bytes) {
  static constexpr std::array<const char*, 5> units{"B", "KiB", "MiB", "GiB", "TiB"};
  auto value = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; value >= 1024 && unit + 1 < units.size(); ++unit) value /= 1024;
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.*f %s", unit == 0 ? 0 : 1, value, units[unit]);
  return text.data();
}

inline std::string readable_address(const void* address) {
  std::array<char, 24> text{};
  std::snprintf(text.data(), text.size(), "0x%zx", reinterpret_cast<std::size_t>(address));
  return text.data();
}

inline std::string owner_name(const segment_info& segment) {
  if (segment.owner == segment_owner::synchronous) return "synchronous calls";
  if (segment.owner == segment_owner::graph) return "graphs";
  if (segment.owner == segment_owner::none) return "no stream";
  // The values of cudaStreamLegacy and cudaStreamPerThread.
  const auto handle = reinterpret_cast<std::uintptr_t>(segment.stream);
  if (handle == 1) return "the legacy stream";
  if (handle == 2) return "per-thread streams";
  return "stream " + readable_address(segment.stream);
}

}  // namespace detail

struct pool_snapshot {
  std::vector<segment_info> segments;  ///< By address, as are their blocks.

  /// The blocks that are allocated and not freed, largest first.
  [[nodiscard]] std::vector<block_info> outstanding() const {
    std::vector<block_info> result;
    for (const segment_info& segment : segments) {
      for (const block_info& block : segment.blocks) {
        if (block.state == block_state::live) result.push_back(block);
      }
    }
    std::stable_sort(result.begin(), result.end(), [](auto& a, auto& b) { return a.size > b.size; });
    return result;
  }

  /// A line for each outstanding block, largest first. Empty if there is none.
  [[nodiscard]] std::string leak_report() const {
    std::string lines;
    std::size_t total = 0;
    const std::vector<block_info> blocks = outstanding();
    for (const block_info& block : blocks) {
      const auto after = std::upper_bound(segments.begin(), segments.end(), block.address,
                                          [](void* p, const segment_info& s) { return p < s.address; });
      total += block.size;
      lines += "  " + detail::readable_address(block.address) + ": " + detail::readable_size(block.size) +
               ", " + detail::owner_name(*(after - 1)) + "\n";
    }
    if (blocks.empty()) return {};
    return "outstanding blocks: " + std::to_string(blocks.size()) + ", " + detail::readable_size(total) +
           "\n" + lines;
  }

  /// The totals, then a line for each owner.
  [[nodiscard]] std::string summary() const {
    struct totals {
      std::size_t segments = 0, live = 0, free = 0, pending = 0, largest_free = 0;

      void add(const segment_info& segment) {
        ++segments;
        for (const block_info& block : segment.blocks) {
          if (block.state == block_state::live) live += block.size;
          if (block.state == block_state::pending) pending += block.size;
          if (block.state != block_state::free) continue;
          free += block.size;
          largest_free = std::max(largest_free, block.size);
        }
      }
      [[nodiscard]] std::string line() const {
        using detail::readable_size;
        return readable_size(live) + " live, " + readable_size(pending) + " pending, " + readable_size(free) +
               " free (largest " + readable_size(largest_free) + ") in " + std::to_string(segments) +
               (segments == 1 ? " segment\n" : " segments\n");
      }
    };
    totals all;
    std::map<std::string, totals> owners;
    for (const segment_info& segment : segments) {
      all.add(segment);
      owners[detail::owner_name(segment)].add(segment);
    }
    std::string text = all.line();
    for (const auto& [name, owned] : owners) text += "  " + name + ": " + owned.line();
    return text;
  }

  friend std::ostream& operator<<(std::ostream& out, const pool_snapshot& snapshot) {
    return out << snapshot.summary();
  }
};

CUPOOL_END_NAMESPACE
