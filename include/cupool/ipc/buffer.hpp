#pragma once

#include <cupool/ipc/error.hpp>
#include <cupool/resources.hpp>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>

CUPOOL_BEGIN_NAMESPACE
namespace ipc {

namespace detail {
struct received_block;
}  // namespace detail

/// The bytes of `value`, to send as metadata.
template <class T>
std::string_view as_metadata(const T& value) noexcept {
  static_assert(std::is_trivially_copyable_v<T> && !std::is_pointer_v<T>, "metadata travels as plain bytes");
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

/// Another process's block, usable by work that is queued on `stream()` after the receive. It goes back to
/// the sender behind the work that is queued on that stream when it is destroyed.
class buffer {
 public:
  buffer() = default;

  [[nodiscard]] CUPOOL_API void* data() const noexcept;
  [[nodiscard]] CUPOOL_API std::size_t size() const noexcept;

  /// The GPU that has the memory, as this process numbers them. -1 for pinned memory, or for none.
  [[nodiscard]] CUPOOL_API int device() const noexcept;

  /// Whether the memory is pinned. The CPU may use it once `stream()` has been synchronised.
  [[nodiscard]] CUPOOL_API bool is_host_accessible() const noexcept;

  [[nodiscard]] CUPOOL_API std::string_view metadata() const noexcept;

  /// The value that the sender gave to `as_metadata`.
  template <class T>
  [[nodiscard]] T metadata_as() const {
    static_assert(std::is_trivially_copyable_v<T>, "metadata travels as plain bytes");
    if (metadata().size() != sizeof(T)) {
      throw error{errc::malformed_message, "the buffer has " + std::to_string(metadata().size()) +
                                               " bytes of metadata, not " + std::to_string(sizeof(T))};
    }
    T value;
    metadata().copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  [[nodiscard]] cuda::stream_ref stream() const noexcept { return stream_handle(); }

  /// Releases on `stream` from now on, which the caller has ordered after all work on the buffer so far. Call
  /// it before the old stream is destroyed.
  void set_stream(cuda::stream_ref stream,
                  cupool::detail::null_stream meaning = cupool::detail::null_stream_here) {
    move_to(meaning.resolve(stream.get()));
  }

  /// Lets another GPU of this process read and write the buffer. The GPU of the receiving stream already can.
  CUPOOL_API void enable_access_from(int device) const;

  /// Throws `errc::peer_lost` if the stream was let through although the sender's work never ended. The
  /// verdict is final once the stream has been synchronised.
  CUPOOL_API void check() const;

  /// What the destructor does. While `stream()` is being captured, nothing can tell when the graph is done
  /// with the block, so the block then stays lent until this process ends. The legacy stream counts as
  /// captured while any blocking stream is. If the stream's green context has ended, reuse waits for the
  /// whole device's queued work, which invalidates an open capture, and the block then stays lent too.
  void release() noexcept { state_.reset(); }

 private:
  friend class channel;

  struct releaser {
    CUPOOL_API void operator()(detail::received_block* block) const noexcept;
  };

  // No type of CCCL's reaches the library, whose names would then depend on CCCL's release.
  [[nodiscard]] CUPOOL_API CUstream stream_handle() const noexcept;
  CUPOOL_API void move_to(CUstream stream);

  std::unique_ptr<detail::received_block, releaser> state_;
};

}  // namespace ipc
CUPOOL_END_NAMESPACE
