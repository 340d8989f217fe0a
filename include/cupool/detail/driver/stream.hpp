// Finding out who a stream is, and where it stands in a capture, without breaking that capture.
#pragma once

#include <cstdint>
#include <cupool/detail/driver/context.hpp>
#include <unordered_set>
#include <vector>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Whether the handle means different streams in different threads or contexts.
CUPOOL_INLINE bool is_default_stream(CUstream stream) noexcept {
  return reinterpret_cast<std::uintptr_t>(stream) <= reinterpret_cast<std::uintptr_t>(CU_STREAM_PER_THREAD);
}

/// Driver 580 deadlocks if it first needs its callback thread while a thread exits, as it does when that
/// thread's default stream still has work that follows a pool allocation on any stream. An empty callback
/// starts it in good time. It gets a stream of its own, since it may queue behind the program's callbacks.
/// That stream lasts as long as this does, because under compute-sanitizer destroying a stream waits for it.
class callback_starter {
 public:
  callback_starter(context_ref context, CUhostFn nothing) : context_{context} {
    const relaxed_capture relaxed;
    const context_guard guard{context.handle};
    driver().stream_create.checked(&stream_, CU_STREAM_NON_BLOCKING);
    if (const CUresult result = driver().launch_host_function(stream_, nothing, nullptr)) {
      driver().stream_destroy(stream_);
      throw_cuda_error(result, driver().launch_host_function.symbol);
    }
  }
  callback_starter(const callback_starter&) = delete;
  callback_starter& operator=(const callback_starter&) = delete;
  ~callback_starter() {
    if (context_.surely_alive()) driver().stream_destroy(stream_);
  }

 private:
  context_ref context_;
  CUstream stream_ = nullptr;
};

/// Ask this before the id: cuStreamGetId invalidates a capture.
CUPOOL_INLINE bool surely_not_capturing(CUstream stream) noexcept {
  CUstreamCaptureStatus status;
  return driver().stream_is_capturing(stream, &status) == CUDA_SUCCESS &&
         status == CU_STREAM_CAPTURE_STATUS_NONE;
}

/// The graph nodes that a capturing stream's next work will follow.
using frontier = std::vector<CUgraphNode>;

struct stream_identity {
  enum class kind {
    ordinary,
    capturing,
    untouchable,  ///< Its capture is invalidated, or it is the legacy stream while a blocking stream
                  ///< captures.
  };

  kind state;
  CUstream handle;
  unsigned long long id = 0;  ///< The stream's if ordinary, the capture's if capturing.
  CUgraph graph = nullptr;
  frontier position{};

  [[nodiscard]] bool ordinary() const noexcept { return state == kind::ordinary; }
  [[nodiscard]] bool capturing() const noexcept { return state == kind::capturing; }
};

inline stream_identity identify_ordinary(CUstream stream) {
  stream_identity result{stream_identity::kind::ordinary, stream};
  driver().stream_id.checked(stream, &result.id);
  return result;
}

inline stream_identity identify(CUstream stream) {
  CUstreamCaptureStatus status{};
  const CUresult asked = driver().stream_is_capturing(stream, &status);
  if (asked == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return {stream_identity::kind::untouchable, stream};
  if (asked != CUDA_SUCCESS) throw_cuda_error(asked, driver().stream_is_capturing.symbol);
  if (status == CU_STREAM_CAPTURE_STATUS_NONE) return identify_ordinary(stream);

  cuuint64_t capture = 0;
  CUgraph graph = nullptr;
  const CUgraphNode* nodes = nullptr;
  const CUgraphEdgeData* edges = nullptr;
  std::size_t count = 0;
  if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE) {
    driver().stream_capture_info.checked(stream, &status, &capture, &graph, &nodes, &edges, &count);
  }
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return {stream_identity::kind::untouchable, stream};
  return {stream_identity::kind::capturing, stream, capture, graph, frontier(nodes, nodes + count)};
}

/// Answers which nodes come before a frontier, walking the graph backwards only as far as it is asked to.
class ancestry {
 public:
  explicit ancestry(const frontier& start) : queue_{start}, seen_{start.begin(), start.end()} {}

  /// May wrongly say no for nodes that lie very far back, which costs only reuse.
  bool covers(const frontier& nodes) {
    for (CUgraphNode node : nodes) {
      while (seen_.count(node) == 0) {
        if (next_ == queue_.size() || next_ == longest_walk) return false;
        visit(queue_[next_++]);
      }
    }
    return true;
  }

 private:
  static constexpr std::size_t longest_walk = 4096;

  void visit(CUgraphNode node) {
    std::size_t count = 0;
    driver().node_dependencies.checked(node, nullptr, nullptr, &count);
    if (count == 0) return;
    frontier parents(count);
    std::vector<CUgraphEdgeData> edges(count);
    driver().node_dependencies.checked(node, parents.data(), edges.data(), &count);
    for (CUgraphNode parent : parents) {
      if (seen_.insert(parent).second) queue_.push_back(parent);
    }
  }

  frontier queue_;
  std::unordered_set<CUgraphNode> seen_;
  std::size_t next_ = 0;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
