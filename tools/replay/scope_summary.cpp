#include "scope_summary.hpp"

#include <algorithm>
#include <numeric>
#include <string_view>

#include "text.hpp"

namespace cupool::replay {
namespace {

/// Unicode's line separators, and the controls that reverse the text after them.
bool disturbs_layout(std::string_view character) {
  const auto between = [&](std::string_view first, std::string_view last) {
    return character >= first && character <= last;
  };
  // NOLINTNEXTLINE(misc-misleading-bidirectional)
  return between("\xE2\x80\xA8", "\xE2\x80\xAE") || between("\xE2\x81\xA6", "\xE2\x81\xA9");
}

void append_name(std::string& path, std::string_view name) {
  constexpr std::string_view digits = "0123456789abcdef";
  while (!name.empty()) {
    const std::string_view character = name.substr(0, printable_length(name));
    if (character.empty() || (character.size() > 1 && disturbs_layout(character))) {
      const auto byte = static_cast<unsigned char>(name.front());
      path += {'\\', 'x', digits[byte / 16U], digits[byte % 16U]};
      name.remove_prefix(1);
    } else {
      if (character == "\\" || character == "/") path += '\\';
      path += character;
      name.remove_prefix(character.size());
    }
  }
}

bool continues_character(char byte) { return (static_cast<unsigned char>(byte) & 0xc0U) == 0x80U; }

std::string describe_rest(const trace& trace, const std::vector<std::uint32_t>& order, std::size_t listed) {
  std::uint64_t failing = 0;
  std::uint64_t holding = 0;
  for (std::size_t i = listed; i < order.size(); ++i) {
    const scope& each = trace.scopes[order[i]];
    if (each.failures != 0) ++failing;
    if (each.unfreed_blocks != 0) ++holding;
  }
  return "And " + count_text(order.size() - listed, "more scope") + " with a live peak of at most " +
         bytes_text(trace.scopes[order[listed]].live_peak) + ": " + count_text(failing) + " with failures, " +
         count_text(holding) + " with blocks never freed. --json lists all.";
}

}  // namespace

std::string scope_path(const trace& trace, std::uint32_t index) {
  std::vector<const scope*> chain;
  for (; index != no_scope; index = chain.back()->parent) chain.push_back(&trace.scopes[index]);
  std::string path;
  for (auto each = chain.rbegin(); each != chain.rend(); ++each) {
    path += '/';
    append_name(path, (*each)->name);
  }
  return path;
}

std::string scope_label(const trace& trace, std::uint32_t index, std::size_t longest) {
  constexpr std::string_view gap = "...";
  std::string path = scope_path(trace, index);
  if (path.size() <= longest) return path;
  std::size_t head = longest / 3;  // The innermost names tell the most.
  std::size_t tail = path.size() - (longest - head - gap.size());
  while (continues_character(path[head])) --head;
  while (continues_character(path[tail])) ++tail;
  return path.replace(head, tail - head, gap);
}

std::string in_scope_text(const trace& trace, std::uint32_t index, std::size_t longest) {
  return index == no_scope ? "" : " in scope \"" + scope_label(trace, index, longest) + '"';
}

std::vector<std::uint32_t> scopes_by_peak(const trace& trace) {
  std::vector<std::uint32_t> order(trace.scopes.size());
  std::iota(order.begin(), order.end(), 0U);
  std::stable_sort(order.begin(), order.end(), [&](std::uint32_t a, std::uint32_t b) {
    return trace.scopes[a].live_peak > trace.scopes[b].live_peak;
  });
  return order;
}

scope_listing list_scopes(const trace& trace, std::size_t most_scopes, std::size_t longest_label) {
  const std::vector<std::uint32_t> order = scopes_by_peak(trace);
  const std::size_t listed = std::min(most_scopes, order.size());
  scope_listing listing;
  listing.rows.push_back(
      {scope_heading, "Live peak", "Allocations", "Failures", "Unfreed blocks", "Unfreed bytes"});
  for (std::size_t i = 0; i < listed; ++i) {
    const scope& each = trace.scopes[order[i]];
    listing.rows.push_back({scope_label(trace, order[i], longest_label), bytes_text(each.live_peak),
                            count_text(each.allocations), count_text(each.failures),
                            count_text(each.unfreed_blocks), bytes_text(each.unfreed_bytes)});
  }
  if (listed < order.size()) listing.rest = describe_rest(trace, order, listed);
  return listing;
}

}  // namespace cupool::replay
