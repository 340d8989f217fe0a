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

/// Live blocks that have something in common.
struct block_group {
  std::size_t bytes = 0, count = 0;
  const block_info* first = nullptr;
  const segment_info* first_in = nullptr;

  void add(const block_info& block, const segment_info& segment) noexcept {
    bytes += block.size;
    if (count++ != 0) return;
    first = &block;
    first_in = &segment;
  }
  [[nodiscard]] std::string total() const {
    return readable_size(bytes) + " in " + std::to_string(count) + (count == 1 ? " block" : " blocks");
  }
};

struct scope_group : block_group {
  std::map<std::size_t, block_group> by_size;
};

inline std::map<std::string_view, scope_group> group_by_scope(const pool_snapshot& snapshot) {
  std::map<std::string_view, scope_group> scopes;
  for (const segment_info& segment : snapshot.segments) {
    for (const block_info& block : segment.blocks) {
      if (block.state != block_state::live) continue;
      scope_group& group = scopes[block.scope];
      group.add(block, segment);
      group.by_size[block.size].add(block, segment);
    }
  }
  return scopes;
}

/// What `describe` says of the largest groups, and one line for all the others: `most` entries in all.
template <class Groups, class Describe>
std::string list_largest(const Groups& groups, std::size_t most, const char* indent, const char* others,
                         Describe describe) {
  std::vector<const typename Groups::mapped_type*> sorted;
  sorted.reserve(groups.size());
  for (const auto& [key, group] : groups) sorted.push_back(&group);
  std::stable_sort(sorted.begin(), sorted.end(), [](auto* a, auto* b) { return a->bytes > b->bytes; });
  const std::size_t shown = sorted.size() <= most ? sorted.size() : most - 1;
  std::string text;
  block_group rest;
  for (std::size_t i = 0; i < sorted.size(); ++i) {
    if (i < shown) {
      text += indent + describe(*sorted[i]);
    } else {
      rest.bytes += sorted[i]->bytes;
      rest.count += sorted[i]->count;
    }
  }
  return rest.count == 0
             ? text
             : text + indent + std::to_string(sorted.size() - shown) + others + rest.total() + "\n";
}

inline std::string scope_line(const block_group& group) {
  const std::string& label = group.first->scope;
  return (label.empty() ? "no scope: " : "scope " + label + ": ") + group.total() + "\n";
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
  constexpr std::size_t lines_below_the_first = 23, most_scopes = 6;
  const auto scopes = detail::group_by_scope(*this);
  if (scopes.empty()) return {};
  std::size_t count = 0, bytes = 0;
  for (const auto& [label, group] : scopes) {
    count += group.count;
    bytes += group.bytes;
  }
  const std::size_t lines_each = scopes.size() <= most_scopes
                                     ? lines_below_the_first / scopes.size()
                                     : (lines_below_the_first - 1) / (most_scopes - 1);
  const auto size_line = [](const detail::block_group& alike) {
    return alike.total() + " of " + detail::readable_size(alike.first->size) +
           (alike.count == 1 ? ", at " : ", the first at ") + detail::readable_address(alike.first->address) +
           ", " + detail::owner_name(*alike.first_in) + "\n";
  };
  return "outstanding blocks: " + std::to_string(count) + ", " + detail::readable_size(bytes) + "\n" +
         detail::list_largest(
             scopes, most_scopes, "  ", " other scopes: ", [&](const detail::scope_group& group) {
               return detail::scope_line(group) + detail::list_largest(group.by_size, lines_each - 1, "    ",
                                                                       " other sizes: ", size_line);
             });
}

std::string pool_snapshot::summary() const {
  struct totals {
    std::size_t segments = 0, live = 0, free = 0, pending = 0, largest_free = 0, on_host = 0;

    void add(const segment_info& segment) {
      ++segments;
      for (const block_info& block : segment.blocks) {
        if (block.state == block_state::live) live += block.size;
        on_host += block.host_bytes;
        if (block.state == block_state::pending) pending += block.size;
        if (block.state != block_state::free) continue;
        free += block.size;
        largest_free = std::max(largest_free, block.size);
      }
    }
    [[nodiscard]] std::string line() const {
      using detail::readable_size;
      return readable_size(live) +
             (on_host != 0 ? " live (" + readable_size(on_host) + " on the host), " : " live, ") +
             readable_size(pending) + " pending, " + readable_size(free) + " free (largest " +
             readable_size(largest_free) + ") in " + std::to_string(segments) +
             (segments == 1 ? " segment\n" : " segments\n");
    }
  };
  totals all;
  std::map<std::string, totals> owners;
  for (const segment_info& segment : segments) {
    all.add(segment);
    owners[detail::owner_name(segment)].add(segment);
  }
  std::string text = (is_asleep ? "asleep: " : "") + all.line();
  for (const auto& [name, owned] : owners) text += "  " + name + ": " + owned.line();
  constexpr std::size_t most_scopes = 10;
  auto scopes = detail::group_by_scope(*this);
  scopes.erase("");
  return text + detail::list_largest(scopes, most_scopes, "  ", " other scopes: ", detail::scope_line);
}

std::ostream& operator<<(std::ostream& out, const pool_snapshot& snapshot) {
  return out << snapshot.summary();
}

CUPOOL_END_NAMESPACE
