// What the null stream means. Inside cupool it never stands for a default stream, but for a synchronous call.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cupool/detail/base/abi.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// The meaning in one file. It travels as a default argument, which is evaluated in the calling file: of an
/// inline body with an #ifdef, the linker would keep one copy.
class null_stream {
 public:
  /// The values of the two handles.
  enum class meaning : std::uint32_t { legacy = 1, per_thread = 2 };

  constexpr explicit null_stream(meaning meant) noexcept : meant_{meant} {}

  /// Never null.
  [[nodiscard]] CUstream resolve(CUstream stream) const noexcept {
    return stream != nullptr ? stream : reinterpret_cast<CUstream>(static_cast<std::uintptr_t>(meant_));
  }

 private:
  meaning meant_;
};

inline constexpr null_stream legacy_null_stream{null_stream::meaning::legacy};

#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
constexpr null_stream null_stream_here{null_stream::meaning::per_thread};
#else
constexpr null_stream null_stream_here = legacy_null_stream;
#endif

}  // namespace detail
CUPOOL_END_NAMESPACE
