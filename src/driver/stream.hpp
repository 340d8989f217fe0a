// Streams: making them, and finding out who one is and where it stands in a capture without breaking that.
#pragma once

#include <cupool/detail/hit/stream_query.hpp>
#include <memory>
#include <optional>

#include "context.hpp"
#include "graph.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

struct stream_deleter {
  void operator()(CUstream stream) const noexcept { driver().stream_destroy(stream); }
};
using unique_stream = std::unique_ptr<CUstream_st, stream_deleter>;

/// A stream of the current context that does not wait for the legacy one.
inline unique_stream make_stream() CUPOOL_UNLOCKED {
  CUstream stream = nullptr;
  driver().stream_create.or_throw(&stream, CU_STREAM_NON_BLOCKING);
  return unique_stream{stream};
}

/// The same, with the highest priority: the driver takes any higher number for that.
inline unique_stream make_urgent_stream() CUPOOL_UNLOCKED {
  CUstream stream = nullptr;
  driver().stream_create_with_priority.or_throw(&stream, CU_STREAM_NON_BLOCKING, -100);
  return unique_stream{stream};
}

inline void synchronize(CUstream stream) CUPOOL_UNLOCKED { driver().stream_synchronize.or_throw(stream); }

inline bool try_synchronize(CUstream stream) noexcept CUPOOL_UNLOCKED {
  return driver().stream_synchronize(stream) == CUDA_SUCCESS;
}

inline void copy_on(CUstream stream, std::uintptr_t to, std::uintptr_t from,
                    std::size_t bytes) CUPOOL_UNLOCKED {
  if (bytes != 0) driver().copy.or_throw(to, from, bytes, stream);
}

inline bool surely_has_no_work(CUstream stream) noexcept CUPOOL_UNLOCKED {
  return driver().stream_query(stream) == CUDA_SUCCESS;
}

/// Empty if the driver does not say.
inline std::optional<bool> is_capturing(CUstream stream) noexcept {
  CUstreamCaptureStatus status{};
  const CUresult result = driver().stream_is_capturing(stream, &status);
  if (result == CUDA_SUCCESS) return status != CU_STREAM_CAPTURE_STATUS_NONE;
  return result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT ? std::optional{true} : std::nullopt;
}

struct stream_identity {
  enum class kind {
    eager,  ///< It does not capture.
    capturing,
    /// Its capture is invalidated, or it is the legacy stream while a blocking stream captures.
    untouchable,
  };

  kind state;
  CUstream handle;
  unsigned long long id = 0;  ///< The stream's if eager, the capture's if capturing.
  CUgraph graph = nullptr;
  frontier position{};

  [[nodiscard]] bool eager() const noexcept { return state == kind::eager; }
  [[nodiscard]] bool capturing() const noexcept { return state == kind::capturing; }
};

inline stream_identity identify_eager(CUstream stream) {
  stream_identity result{stream_identity::kind::eager, stream};
  driver().stream_id.or_throw(stream, &result.id);
  return result;
}

inline stream_identity identify(CUstream stream) {
  CUstreamCaptureStatus status{};
  const CUresult asked = driver().stream_is_capturing(stream, &status);
  if (asked == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return {stream_identity::kind::untouchable, stream};
  if (asked != CUDA_SUCCESS) throw_cuda_error(asked, driver().stream_is_capturing.symbol);
  if (status == CU_STREAM_CAPTURE_STATUS_NONE) return identify_eager(stream);

  cuuint64_t capture = 0;
  CUgraph graph = nullptr;
  const CUgraphNode* nodes = nullptr;
  const CUgraphEdgeData* edges = nullptr;
  std::size_t count = 0;
  if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE) {
    driver().stream_capture_info.or_throw(stream, &status, &capture, &graph, &nodes, &edges, &count);
  }
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return {stream_identity::kind::untouchable, stream};
  return {stream_identity::kind::capturing, stream, capture, graph, make_frontier(nodes, edges, count)};
}

}  // namespace detail
CUPOOL_END_NAMESPACE
