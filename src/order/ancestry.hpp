// What the edges of a graph say about order. Only a plain edge waits for its node to end.
#pragma once

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "../driver/graph.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline bool has_ended(const frontier& points) noexcept {
  return std::all_of(points.begin(), points.end(),
                     [](graph_point p) { return p.reached == progress::ended; });
}

/// Answers what has surely happened at a frontier, walking the graph backwards only as far as it is asked to.
class ancestry {
 public:
  /// Whose earlier nodes will be asked about.
  ///
  /// Programmatic stream serialisation is captured as a programmatic edge and nothing else. So that a
  /// stream's later kernels still follow both, a kernel behind such an edge does not end before the one in
  /// front. A GPU test pins that. It is not documented for events, so between streams only plain edges count.
  enum class of { same_stream, any_stream };

  ancestry(const frontier& start, of whose) : whose_{whose} {
    for (const graph_point& point : start) learn(point);
  }

  /// May wrongly say no for nodes that lie very far back, which costs only reuse.
  bool covers(const frontier& points) {
    for (const graph_point& point : points) {
      while (known_[point.node] < point.reached) {
        if (next_ == queue_.size() || next_ == longest_walk) return false;
        visit(queue_[next_++]);
      }
    }
    return true;
  }

 private:
  /// In nodes. It bounds the cost of a miss in a very long capture.
  static constexpr std::size_t longest_walk = 4096;

  void learn(graph_point point) {
    progress& known = known_[point.node];
    if (known >= point.reached) return;
    known = point.reached;
    queue_.push_back(point);
  }

  /// A node that has started has seen all its edges fire.
  void visit(graph_point point) {
    for_each_parent(point.node, [&](CUgraphNode parent, const CUgraphEdgeData& edge) {
      const bool serialised = whose_ == of::same_stream && point.reached == progress::ended &&
                              edge.from_port == CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
      learn({parent, serialised ? progress::ended : awaited_by(edge)});
    });
  }

  of whose_;
  frontier queue_;
  std::unordered_map<CUgraphNode, progress> known_;
  std::size_t next_ = 0;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
