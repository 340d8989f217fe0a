// The memory that graphs own, and its reuse inside a capture.
//
// Graph memory nodes would rule out cloning, and do not work for pinned or managed pools. So a capture gets
// ordinary segments, which a user object ties to its graph.
#pragma once

#include <algorithm>
#include <atomic>
#include <map>
#include <memory>
#include <vector>

#include "../base/surroundings.hpp"
#include "ancestry.hpp"
#include "heap_set.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class graph_scratch;

/// What one capture took from one pool. It lasts until the graph, its clones and executables are gone.
struct graph_memory {
  struct lane {
    stream_heap* heap;
    frontier position;  ///< Every use of the lane's free memory comes at or before these nodes.
  };

  /// A block of one lane that a stream of the capture used up to `position`.
  struct handover {
    block* item;
    frontier position;
  };

  shared_flag gone = std::make_shared<std::atomic<bool>>(false);
  std::vector<lane> lanes;
  std::vector<handover> handovers;
  std::vector<block*> held;                ///< Until the graph is gone.
  std::shared_ptr<graph_scratch> scratch;  ///< If it has joined a group.
};

class graph_set {
 public:
  explicit graph_set(heap_set& heaps) noexcept : heaps_{heaps} {}

  [[nodiscard]] bool empty() const noexcept CUPOOL_LOCKED { return graphs_.empty(); }

  /// Dropping these can block, so it is left to whoever releases the mutex.
  [[nodiscard]] std::vector<std::shared_ptr<graph_scratch>>& ended_scratch() noexcept CUPOOL_LOCKED {
    return ended_scratch_;
  }

  /// Calls `visit` with the block of each hold that a graph has.
  template <class Visit>
  void for_each_hold(Visit visit) const CUPOOL_LOCKED {
    for (const auto& [capture, graph] : graphs_) {
      for (block* item : graph.held) visit(*item);
      for (const graph_memory::handover& handover : graph.handovers) visit(*handover.item);
    }
  }

  graph_memory& of(const stream_identity& stream) CUPOOL_LOCKED {
    CUPOOL_ASSERT(stream.capturing());
    const auto [entry, is_new] = graphs_.try_emplace(stream.id);
    try {
      if (is_new) watch_end_of(stream.graph, entry->second.gone, any_gone_);
    } catch (...) {
      graphs_.erase(entry);
      throw;
    }
    return entry->second;
  }

  /// A heap whose free memory is safe for the stream's next captured work. The handle alone does not prove
  /// that: a stream's dependencies can be replaced, and its handle recycled, in the middle of a capture.
  stream_heap& lane_of(const stream_identity& stream) CUPOOL_LOCKED {
    graph_memory& graph = of(stream);
    ancestry before{stream.position, ancestry::of::same_stream};
    for (auto lane = graph.lanes.rbegin(); lane != graph.lanes.rend(); ++lane) {
      if (lane->heap->stream == stream.handle && before.covers(lane->position)) {
        lane->position = stream.position;
        return *lane->heap;
      }
    }
    graph_memory::lane fresh{nullptr, stream.position};
    graph.lanes.reserve(graph.lanes.size() + 1);
    fresh.heap = &heaps_.open_lane(graph, stream.handle);
    return *graph.lanes.emplace_back(std::move(fresh)).heap;
  }

  /// Gives `lane`, which has just come from `lane_of(stream)`, its blocks back from the streams that it has
  /// joined.
  static void accept_handovers(stream_heap& lane, const stream_identity& stream) CUPOOL_LOCKED {
    std::vector<graph_memory::handover>& handovers = lane.graph->handovers;
    ancestry before{stream.position, ancestry::of::any_stream};
    for (std::size_t i = handovers.size(); i-- > 0;) {
      if (&owner_of(*handovers[i].item) != &lane || !before.covers(handovers[i].position)) continue;
      drop_hold(*handovers[i].item);
      std::swap(handovers[i], handovers.back());
      handovers.pop_back();
    }
  }

  /// Keeps a block from its lane until every node of `position` has ended.
  static void hand_over(graph_memory& graph, block& item, frontier position) CUPOOL_LOCKED {
    for (graph_point& point : position) point.reached = progress::ended;
    graph.handovers.push_back({&item, std::move(position)});
    add_hold(item);
  }

  /// Keeps a block from reuse until the graph is gone.
  static void hold(graph_memory& graph, block& item) CUPOOL_LOCKED {
    graph.held.push_back(&item);
    add_hold(item);
  }

  /// Takes back the memory of the graphs that are gone. All their launches have ended by then.
  void collect() CUPOOL_LOCKED {
    // Under compute-sanitizer the walk can throw, and must then be made again.
    if (!any_gone_->load() || (!under_compute_sanitizer() && !any_gone_->exchange(false))) return;
    for (auto entry = graphs_.begin(); entry != graphs_.end();) {
      graph_memory& graph = entry->second;
      if (!graph.gone->load()) {
        ++entry;
        continue;
      }
      if (graph.scratch) ended_scratch_.push_back(std::move(graph.scratch));
      if (under_compute_sanitizer()) await_synchronize(graph);
      for (block* item : graph.held) drop_hold(*item);
      for (const graph_memory::handover& handover : graph.handovers) drop_hold(*handover.item);
      for (const graph_memory::lane& lane : graph.lanes) heaps_.retire(*lane.heap);
      entry = graphs_.erase(entry);
    }
  }

 private:
  /// compute-sanitizer does not know that a released user object means finished launches.
  void await_synchronize(const graph_memory& graph) CUPOOL_LOCKED {
    for (block* item : graph.held) heaps_.hold(heaps_.commons(), *item);
    for (const graph_memory::lane& lane : graph.lanes) {
      const heap_lock lock{*lane.heap};
      lane.heap->blocks().stamp_every_block();
      lane.heap->end_epoch();
    }
  }

  heap_set& heaps_;
  /// Spares each miss a look at every graph.
  const shared_flag any_gone_ = std::make_shared<std::atomic<bool>>(false);
  std::map<unsigned long long, graph_memory> graphs_ CUPOOL_POOL_GUARDED;  ///< By capture id.
  std::vector<std::shared_ptr<graph_scratch>> ended_scratch_ CUPOOL_POOL_GUARDED;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
