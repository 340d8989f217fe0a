// The nodes and edges of a graph, and its end. None of these calls blocks.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <vector>

#include "context.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// How far a node has got.
enum class progress { unknown, started, ended };

struct graph_point {
  CUgraphNode node;
  progress reached;
};

/// What a capturing stream's next work will follow.
using frontier = std::vector<graph_point>;

/// A programmatic or launch-completion edge fires while its kernel runs. Unknown kinds count as such.
inline progress awaited_by(const CUgraphEdgeData& edge) noexcept {
  const bool plain = edge.from_port == CU_GRAPH_KERNEL_NODE_PORT_DEFAULT && edge.to_port == 0 &&
                     edge.type == CU_GRAPH_DEPENDENCY_TYPE_DEFAULT;
  return plain ? progress::ended : progress::started;
}

inline frontier make_frontier(const CUgraphNode* nodes, const CUgraphEdgeData* edges, std::size_t count) {
  frontier result;
  for (std::size_t i = 0; i < count; ++i) {
    result.push_back({nodes[i], edges != nullptr ? awaited_by(edges[i]) : progress::ended});
  }
  return result;
}

/// Calls `visit(parent, edge)` for each edge into `node`.
template <class Visit>
void for_each_parent(CUgraphNode node, Visit visit) {
  std::size_t count = 0;
  driver().node_dependencies.or_throw(node, nullptr, nullptr, &count);
  if (count == 0) return;
  std::vector<CUgraphNode> parents(count);
  std::vector<CUgraphEdgeData> edges(count);
  driver().node_dependencies.or_throw(node, parents.data(), edges.data(), &count);
  for (std::size_t i = 0; i < count; ++i) visit(parents[i], edges[i]);
}

using shared_flag = std::shared_ptr<std::atomic<bool>>;

/// Sets `gone` and then `any_gone` once the graph, its clones, its executables and all their launches are
/// gone.
inline void watch_end_of(CUgraph graph, const shared_flag& gone, const shared_flag& any_gone) {
  using flag_pair = std::array<shared_flag, 2>;
  // This runs on a thread of the driver's, where CUDA must not be called.
  const auto on_release = [](void* data) {
    const std::unique_ptr<flag_pair> flags{static_cast<flag_pair*>(data)};
    for (const shared_flag& flag : *flags) flag->store(true);
  };
  const relaxed_capture relaxed;
  auto data = std::make_unique<flag_pair>(flag_pair{gone, any_gone});
  CUuserObject object = nullptr;
  driver().user_object_create.or_throw(&object, data.get(), on_release, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  [[maybe_unused]] const flag_pair* const owned_by_object = data.release();
  if (const CUresult result =
          driver().graph_retain_user_object(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE)) {
    driver().user_object_release(object, 1);
    throw_cuda_error(result, driver().graph_retain_user_object.symbol);
  }
}

}  // namespace detail
CUPOOL_END_NAMESPACE
