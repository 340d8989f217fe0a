// The printed forms of a snapshot.

#include <algorithm>
#include <cstdint>
#include <cupool/detail/base/text.hpp>
#include <cupool/snapshot.hpp>
#include <map>
#include <ostream>

CUPOOL_BEGIN_NAMESPACE

namespace detail {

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

std::vector<block_info> pool_snapshot::outstanding() const {
  std::vector<block_info> result;
  for (const segment_info& segment : segments) {
    for (const block_info& block : segment.blocks) {
      if (block.state == block_state::live) result.push_back(block);
    }
  }
  std::stable_sort(result.begin(), result.end(), [](auto& a, auto& b) { return a.size > b.size; });
  return result;
}

std::string pool_snapshot::leak_report() const {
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
  return "outstanding blocks: " + std::to_string(blocks.size()) + ", " + detail::readable_size(total) + "\n" +
         lines;
}

std::string pool_snapshot::summary() const {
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

std::ostream& operator<<(std::ostream& out, const pool_snapshot& snapshot) {
  return out << snapshot.summary();
}

CUPOOL_END_NAMESPACE
