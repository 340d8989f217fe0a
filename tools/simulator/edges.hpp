// The edges into a graph node, or into a capturing stream's next node.
#pragma once

#include <cuda.h>

#include <simulator/machine.hpp>
#include <vector>

namespace cupool::simulator {

/// Two parallel arrays, as the driver gives them.
struct edge_list {
  std::vector<CUgraphNode> from;
  std::vector<CUgraphEdgeData> data;

  [[nodiscard]] edge kind(std::size_t i) const { return static_cast<edge>(data[i].from_port); }

  void add(CUgraphNode node, edge how) {
    for (std::size_t i = 0; i < from.size(); ++i) {
      if (from[i] == node && kind(i) == how) return;
    }
    from.push_back(node);
    CUgraphEdgeData& added = data.emplace_back();
    added.from_port = static_cast<unsigned char>(how);
    added.type =
        how == edge::programmatic ? CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC : CU_GRAPH_DEPENDENCY_TYPE_DEFAULT;
  }

  /// Adds the edges of `other`, with its plain ones turned into `how`.
  void join(const edge_list& other, edge how) {
    const edge_list copy = other;  // NOLINT(performance-unnecessary-copy-initialization): it may be this one.
    for (std::size_t i = 0; i < copy.from.size(); ++i)
      add(copy.from[i], copy.kind(i) == edge::plain ? how : copy.kind(i));
  }
};

}  // namespace cupool::simulator
