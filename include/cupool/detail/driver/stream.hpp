// Finding out who a stream is, and where it stands in a capture, without breaking that capture.
#pragma once

#include <cstdint>
#include <cupool/detail/driver/context.hpp>
#include <cupool/detail/driver/graph.hpp>
#include <memory>
#include <optional>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Whether the handle means different streams in different threads or contexts.
CUPOOL_INLINE bool is_default_stream(CUstream stream) noexcept {
  return reinterpret_cast<std::uintptr_t>(stream) <= reinterpret_cast<std::uintptr_t>(CU_STREAM_PER_THREAD);
}

struct event_deleter {
  void operator()(CUevent event) const noexcept { driver().event_destroy(event); }
};
using unique_event = std::unique_ptr<CUevent_st, event_deleter>;

/// An event of the current context.
inline unique_event make_event() {
  CUevent event = nullptr;
  driver().event_create.checked(&event, CU_EVENT_DISABLE_TIMING);
  return unique_event{event};
}

/// Ask this before the id: cuStreamGetId invalidates a capture.
CUPOOL_INLINE bool surely_not_capturing(CUstream stream) noexcept {
  CUstreamCaptureStatus status;
  return driver().stream_is_capturing(stream, &status) == CUDA_SUCCESS &&
         status == CU_STREAM_CAPTURE_STATUS_NONE;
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
  return {stream_identity::kind::capturing, stream, capture, graph, make_frontier(nodes, edges, count)};
}

}  // namespace detail
CUPOOL_END_NAMESPACE
