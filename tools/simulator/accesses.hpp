// Reads and writes of memory, checked against earlier ones by physical address. All of it needs the world's
// mutex.
#pragma once

#include <set>
#include <simulator/world.hpp>
#include <utility>

namespace cupool::simulator {

/// Whether `earlier` has ended when a node behind `edges` starts. A node's start implies what its own edges
/// wait for. Its end also implies the end of what it follows through a programmatic edge.
inline bool ends_before(CUgraphNode earlier, const edge_list& edges) {
  std::set<std::pair<CUgraphNode, bool>> seen;
  std::vector<std::pair<const edge_list*, bool>> left{{&edges, false}};
  while (!left.empty()) {
    const auto [into, child_ended] = left.back();
    left.pop_back();
    for (std::size_t i = 0; i < into->from.size(); ++i) {
      const bool ended = into->kind(i) == edge::plain || (child_ended && into->kind(i) == edge::programmatic);
      if (ended && into->from[i] == earlier) return true;
      if (seen.emplace(into->from[i], ended).second)
        left.emplace_back(&reinterpret_cast<node*>(into->from[i])->parents, ended);
    }
  }
  return false;
}

inline CUgraphNode add_node(stream& on, const std::optional<access>& what) {
  auto* const added = reinterpret_cast<CUgraphNode>(
      &on.capture->nodes.emplace_back(node{std::exchange(on.frontier, {}), what}));
  on.frontier.add(added, edge::plain);
  return added;
}

/// The physical addresses behind `where`. A pool's memory has the same ones as the program sees.
inline std::vector<range> translate(world& w, range where) {
  if (w.pages.is_reserved(where.begin)) {
    const std::optional<std::vector<range>> found = w.pages.translate(where);
    if (!found) w.violate("an address was used that is not mapped, or has no access");
    return found.value_or(std::vector<range>{});
  }
  const auto found = w.allocations.upper_bound(where.begin);
  if (found == w.allocations.begin() || std::prev(found)->second.end < where.end) {
    w.violate("memory was used that the driver had not allocated");
  }
  return {where};
}

inline void read(world& w, range physical, const work& done, std::optional<std::uint32_t> value) {
  w.memory.update(physical, [&](history& past) {
    if (value && past.value != value) w.violate("a read found other data");
    const auto replaced = [&](const work& earlier) { return earlier.on == done.on || earlier.observed(); };
    past.reads.erase(std::remove_if(past.reads.begin(), past.reads.end(), replaced), past.reads.end());
    past.reads.push_back(done);
  });
}

/// Follows the write of `what`, and gives its target the values of its source.
inline void finish_copy(world& w, const stream& on, const access& what, const work& done) {
  std::vector<std::pair<range, std::optional<std::uint32_t>>> values;
  std::uintptr_t target = what.where.begin;
  w.pages.note_use(*what.copied_from, done);
  for (const range piece : translate(w, *what.copied_from)) {
    if (!w.is_ordered(piece, on.before, false)) w.violate("a copy raced with a write");
    read(w, piece, done, std::nullopt);
    w.memory.inspect_parts(piece, [&](range part, const history& past) {
      values.emplace_back(range{target + part.begin - piece.begin, target + part.end - piece.begin},
                          past.value);
    });
    target += piece.size();
  }
  for (const auto& [where, value] : values) {
    for (const range piece : translate(w, where)) w.memory.assign(piece, {done, {}, value});
  }
}

/// `on` is null for the CPU.
inline void perform(world& w, stream* on, const access& what) {
  const std::vector<range> pieces = translate(w, what.where);
  for (const range piece : pieces) {
    if (!w.is_ordered(piece, on != nullptr ? on->before : clock{}, what.is_write))
      w.violate("two accesses raced");
  }
  const work done = on != nullptr ? w.enqueue(*on) : work{};
  if (on != nullptr) w.pages.note_use(what.where, done);
  for (const range piece : pieces)
    what.is_write ? w.memory.assign(piece, {done, {}, what.value}) : read(w, piece, done, what.value);
  if (what.copied_from) finish_copy(w, *on, what, done);
}

/// By the CPU, to or from memory that the driver may know nothing of. Only the values move, and no real byte.
inline void copy_on_cpu(world& w, range to, range from) {
  if (!w.is_ordered(from, clock{}, false) || !w.is_ordered(to, clock{}))
    w.violate("a copy on the CPU raced with the GPU");
  std::vector<std::pair<range, std::optional<std::uint32_t>>> values;
  w.memory.inspect_parts(from, [&](range part, const history& past) {
    values.emplace_back(range{to.begin + part.begin - from.begin, to.begin + part.end - from.begin},
                        past.value);
  });
  w.memory.clear(to);
  for (const auto& [where, value] : values) w.memory.assign(where, {work{}, {}, value});
}

inline void capture(world& w, stream& on, const access& what) {
  CUgraphNode added = add_node(on, what);
  const auto note = [&](std::vector<graph_use>& uses) {
    uses.erase(
        std::remove_if(uses.begin(), uses.end(), [](const graph_use& use) { return use.by.expired(); }),
        uses.end());
    uses.push_back({on.capture, added});
  };
  for (const range piece : translate(w, what.where)) w.graph_memory.update(piece, note);
  if (!what.copied_from) return;
  for (const range piece : translate(w, *what.copied_from)) w.graph_memory.update(piece, note);
}

inline void check_unused(world& w, const stream* on, range physical) {
  // A graph can be launched on any stream, so to a capture only what the host has seen end is over.
  const clock host;
  if (!w.is_ordered(physical, on != nullptr && !on->capture ? on->before : host)) {
    w.violate("memory was handed out while earlier work on it was unordered");
  }
  w.graph_memory.inspect(physical, [&](const std::vector<graph_use>& uses) {
    for (const graph_use& use : uses) {
      const std::shared_ptr<graph> by = use.by.lock();
      if (by && !by->invalidated &&
          (on == nullptr || on->capture != by || !ends_before(use.at, on->frontier))) {
        w.violate("memory was handed out while a graph could still use it");
      }
    }
  });
}

}  // namespace cupool::simulator
