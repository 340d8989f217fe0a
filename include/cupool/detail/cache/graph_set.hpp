// The memory that graphs own, and its reuse inside a capture.
#pragma once

#include <algorithm>
#include <atomic>
#include <cupool/detail/cache/heap_set.hpp>
#include <map>
#include <memory>
#include <vector>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// What one capture took from one pool. It lasts until the graph, its clones and executables are gone.
struct graph_arena {
  struct lane {
    stream_heap* blocks;
    frontier position;  ///< Every use of the lane's free memory comes at or before these nodes.
  };

  /// A block of one lane that a stream of the capture used up to `position`.
  struct handover {
    block* item;
    frontier position;
  };

  std::shared_ptr<std::atomic<bool>> gone = std::make_shared<std::atomic<bool>>(false);
  std::vector<lane> lanes;
  std::vector<handover> handovers;
  std::vector<block*> held;
};

/// Needs the pool's mutex.
class graph_set {
 public:
  explicit graph_set(heap_set& heaps) noexcept : heaps_{heaps} {}

  [[nodiscard]] bool empty() const noexcept { return arenas_.empty(); }

  graph_arena& of(const stream_identity& stream) {
    const auto [entry, is_new] = arenas_.try_emplace(stream.id);
    try {
      if (is_new) watch(stream.graph, entry->second.gone);
    } catch (...) {
      arenas_.erase(entry);
      throw;
    }
    return entry->second;
  }

  /// A heap whose free memory is safe for the stream's next captured work. The handle alone does not prove
  /// that: a stream's dependencies can be replaced, and its handle recycled, in the middle of a capture.
  stream_heap& lane_of(const stream_identity& stream) {
    graph_arena& arena = of(stream);
    ancestry before{stream.position, ancestry::of::same_stream};
    for (auto lane = arena.lanes.rbegin(); lane != arena.lanes.rend(); ++lane) {
      if (lane->blocks->stream == stream.handle && before.covers(lane->position)) {
        lane->position = stream.position;
        return *lane->blocks;
      }
    }
    graph_arena::lane fresh{nullptr, stream.position};
    arena.lanes.reserve(arena.lanes.size() + 1);
    fresh.blocks = &heaps_.open_lane(arena, stream.handle);
    return *arena.lanes.emplace_back(std::move(fresh)).blocks;
  }

  /// Gives `lane`, which has just come from `lane_of(stream)`, its blocks back from the streams that it has
  /// joined.
  static void accept_handovers(stream_heap& lane, const stream_identity& stream) {
    std::vector<graph_arena::handover>& handovers = lane.arena->handovers;
    ancestry before{stream.position, ancestry::of::any_stream};
    for (std::size_t i = handovers.size(); i-- > 0;) {
      if (&owner_of(*handovers[i].item->home) != &lane || !before.covers(handovers[i].position)) continue;
      heap_set::drop_hold(*handovers[i].item);
      std::swap(handovers[i], handovers.back());
      handovers.pop_back();
    }
  }

  /// Keeps a block from its lane until every node of `position` has ended.
  static void hand_over(graph_arena& arena, block& item, frontier position) {
    for (graph_point& point : position) point.reached = progress::ended;
    arena.handovers.push_back({&item, std::move(position)});
    ++item.holds;
  }

  /// Keeps a block from reuse until the graph is gone.
  static void hold(graph_arena& arena, block& item) {
    arena.held.push_back(&item);
    ++item.holds;
  }

  /// Takes back the memory of the graphs that are gone. All their launches have ended by then.
  void collect() {
    for (auto entry = arenas_.begin(); entry != arenas_.end();) {
      const graph_arena& arena = entry->second;
      if (!arena.gone->load(std::memory_order_acquire)) {
        ++entry;
        continue;
      }
      if (under_compute_sanitizer()) await_synchronize(arena);
      for (block* item : arena.held) heap_set::drop_hold(*item);
      for (const graph_arena::handover& handover : arena.handovers) heap_set::drop_hold(*handover.item);
      for (const graph_arena::lane& lane : arena.lanes) heaps_.retire(*lane.blocks);
      entry = arenas_.erase(entry);
    }
  }

 private:
  using flag = std::shared_ptr<std::atomic<bool>>;

  /// compute-sanitizer does not know that a released user object means finished launches.
  void await_synchronize(const graph_arena& arena) {
    for (block* item : arena.held) heaps_.hold(heaps_.orphans(), *item);
    for (const graph_arena::lane& lane : arena.lanes) {
      const heap_lock lock{*lane.blocks};
      const std::uint64_t unfenced = lane.blocks->end_epoch();
      for (segment& owned : lane.blocks->segments()) owned.stamp = unfenced;
    }
  }

  /// Runs on a thread of the driver's, where CUDA must not be called.
  static void on_release(void* data) {
    const std::unique_ptr<flag> gone{static_cast<flag*>(data)};
    (*gone)->store(true, std::memory_order_release);
  }

  static void watch(CUgraph graph, const flag& gone) {
    const relaxed_capture relaxed;
    auto data = std::make_unique<flag>(gone);
    CUuserObject object = nullptr;
    driver().user_object_create.checked(&object, data.get(), &on_release, 1,
                                        CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    [[maybe_unused]] const flag* const owned_by_object = data.release();
    if (const CUresult result =
            driver().graph_retain_user_object(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE)) {
      driver().user_object_release(object, 1);
      throw_cuda_error(result, driver().graph_retain_user_object.symbol);
    }
  }

  heap_set& heaps_;
  std::map<unsigned long long, graph_arena> arenas_;  ///< By capture id.
};

}  // namespace detail
CUPOOL_END_NAMESPACE
