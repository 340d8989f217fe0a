#pragma once

#include <cupool/detail/ipc/import_link.hpp>
#include <cupool/resources.hpp>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <type_traits>
#include <utility>

CUPOOL_BEGIN_NAMESPACE
namespace ipc {

namespace detail {

inline CUstream spell_out(cuda::stream_ref stream, null_stream meaning) noexcept {
  if (stream.get() != nullptr) return stream.get();
  return meaning.per_thread ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
}

}  // namespace detail

/// The bytes of `value`, to send as metadata.
template <class T>
std::string_view as_metadata(const T& value) noexcept {
  static_assert(std::is_trivially_copyable_v<T> && !std::is_pointer_v<T>, "metadata travels as plain bytes");
  return detail::bytes_of(value);
}

/// Another process's block, usable by work that is queued on `stream()` after the receive. It goes back to
/// the sender behind the work that is queued on that stream when it is destroyed.
class buffer {
 public:
  buffer() = default;
  buffer(buffer&& other) noexcept : state_{std::exchange(other.state_, {})} {}
  buffer& operator=(buffer&& other) noexcept {
    if (this == &other) return *this;
    release();
    state_ = std::exchange(other.state_, {});
    return *this;
  }
  ~buffer() { release(); }

  [[nodiscard]] void* data() const noexcept { return state_.data; }
  [[nodiscard]] std::size_t size() const noexcept { return state_.size; }

  /// The GPU that has the memory, as this process numbers them. -1 for pinned memory, or for none.
  [[nodiscard]] int device() const noexcept { return state_.segment ? state_.segment->pool().device() : -1; }

  /// Whether the memory is pinned. The CPU may use it once `stream()` has been synchronised.
  [[nodiscard]] bool is_host_accessible() const noexcept {
    return state_.segment && state_.segment->pool().record().memory == detail::memory_kind::pinned;
  }

  [[nodiscard]] std::string_view metadata() const noexcept { return state_.metadata; }

  /// The value that the sender gave to `as_metadata`.
  template <class T>
  [[nodiscard]] T metadata_as() const {
    static_assert(std::is_trivially_copyable_v<T>, "metadata travels as plain bytes");
    if (metadata().size() == sizeof(T)) return detail::read_record<T>(metadata());
    throw error{errc::malformed_message, "the buffer has " + std::to_string(metadata().size()) +
                                             " bytes of metadata, not " + std::to_string(sizeof(T))};
  }

  [[nodiscard]] cuda::stream_ref stream() const noexcept { return state_.stream; }

  /// Releases on `stream` from now on, which the caller has ordered after all work on the buffer so far. Call
  /// it before the old stream is destroyed.
  void set_stream(cuda::stream_ref stream, detail::null_stream meaning = detail::null_stream_here) {
    if (!state_.link || !detail::driver_usable()) return;
    CUstream handle = detail::spell_out(stream, meaning);
    const detail::stream_scope scope{handle, 0, "move a buffer to this stream"};
    bind(handle);
  }

  /// Lets another GPU of this process read and write the buffer. The GPU of the receiving stream already can.
  void enable_access_from(int device) const {
    if (state_.segment) state_.segment->pool().enable_access_from(device);
  }

  /// Throws `errc::peer_lost` if the stream was let through although the sender's work never ended. The
  /// verdict is final once the stream has been synchronised.
  void check() const {
    if (state_.link && detail::driver_usable() && state_.link->was_cut_short(state_.held)) {
      detail::throw_sender_lost();
    }
  }

  /// What the destructor does. While `stream()` is being captured, nothing can tell when the graph is done
  /// with the block, so the block then stays lent until this process ends.
  void release() noexcept {
    state old = std::exchange(state_, {});
    if (!old.link || !detail::driver_usable()) return;
    // The link keeps the segment mapped until the sender, having seen the release, asks for it back.
    old.segment.reset();
    try {
      if (old.context.destroyed()) {
        if (old.regular_context.destroyed()) return old.link->release_now(old.held);
        // A green context's streams are gone, but their work runs on.
        const detail::context_scope scope{old.regular_context.handle};
        return old.link->release_after(detail::stream_after_everything{}.get(), old.held);
      }
      const detail::context_scope scope{old.context.handle};
      // Another thread's default stream has no name here, but the legacy stream waits for it.
      const bool out_of_reach =
          old.stream == CU_STREAM_PER_THREAD && old.thread != std::this_thread::get_id();
      CUstream stream = out_of_reach ? CU_STREAM_LEGACY : old.stream;
      if (detail::surely_not_capturing(stream)) old.link->release_after(stream, old.held);
    } catch (const std::exception&) {
      return;  // The context has failed. Keeping the block is the safe side.
    }
  }

 private:
  friend class channel;

  struct state {
    std::shared_ptr<detail::import_link> link;
    std::shared_ptr<const detail::segment_import> segment;
    detail::claim held;
    void* data = nullptr;
    std::size_t size = 0;
    std::string metadata;
    CUstream stream = nullptr;
    detail::context_ref context;
    detail::context_ref regular_context;  ///< The same, unless that is a green one.
    std::thread::id thread;
  };

  /// Needs the context of `stream` current. A failure gives the block straight back.
  buffer(std::shared_ptr<detail::import_link> link, detail::claim held,
         const detail::decoded_buffer& received, CUstream stream) {
    try {
      if (received.message.block.size != 0) {
        state_.segment = link->map(received.message);
        state_.data = state_.segment->locate(received.message.block);
        state_.size = received.message.block.size;
        enable_access_from(detail::current_device());
      }
      state_.metadata = received.metadata;
      bind(stream);
      link->wait_on(stream, held);
    } catch (...) {
      state_ = {};
      link->release_now(held);
      throw;
    }
    state_.link = std::move(link);
    state_.held = held;
  }

  void bind(CUstream stream) {
    const detail::context_ref regular = detail::regular_context_of(stream);
    state_.context = detail::current_context();
    state_.regular_context = regular;
    state_.stream = stream;
    state_.thread = std::this_thread::get_id();
  }

  state state_;
};

}  // namespace ipc
CUPOOL_END_NAMESPACE
