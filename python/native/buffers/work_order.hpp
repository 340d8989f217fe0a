// Which streams may have work on a buffer, and how to get behind that work from any thread.
#pragma once

#include <cupool/detail/hit/null_stream.hpp>
#include <src/driver/service_context.hpp>
#include <src/driver/sharing.hpp>
#include <vector>

#include "../frameworks/per_device.hpp"

namespace cupool::python {

using device_services = per_device<detail::service_context>;

inline detail::service_context& service_on(device_services& services, int device) {
  return services.get(device, [&] { return std::make_unique<detail::service_context>(device); });
}

/// A device's primary context, and a stream there that only ever waits. Never destroyed.
inline detail::service_context& follower_on(int device) {
  static auto* const followers = new device_services;
  return service_on(*followers, device);
}

/// Unlike a thread's id, it never repeats.
inline std::uint64_t thread_number() noexcept {
  static std::atomic<std::uint64_t> threads{0};
  thread_local const std::uint64_t number = ++threads;
  return number;
}

/// A handle, with what a default stream needs to mean the same on every thread.
class placed_stream {
 public:
  class scope;

  placed_stream(CUstream handle, int device) noexcept
      : handle_{detail::legacy_null_stream.resolve(handle)},
        device_{device},
        thread_{handle == CU_STREAM_PER_THREAD ? thread_number() : 0} {}

  [[nodiscard]] int device() const noexcept { return device_; }

  /// Another thread's default stream has no name here, but the legacy stream waits for it.
  [[nodiscard]] CUstream handle() const noexcept {
    return thread_ != 0 && thread_ != thread_number() ? CU_STREAM_LEGACY : handle_;
  }

  [[nodiscard]] bool is(const placed_stream& other) const noexcept {
    return handle_ == other.handle_ && thread_ == other.thread_ &&
           (device_ == other.device_ || !detail::is_default_stream(handle_));
  }

 private:
  CUstream handle_;
  int device_;
  std::uint64_t thread_;
};

/// While this lives, the driver takes `get()` for that stream.
class placed_stream::scope {
 public:
  explicit scope(const placed_stream& stream)
      : handle_{stream.handle()},
        guard_{detail::is_current_device(stream.device_) ? nullptr : follower_on(stream.device_).context()} {}

  [[nodiscard]] CUstream get() const noexcept { return handle_; }

 private:
  CUstream handle_;
  detail::context_guard guard_;
};

/// Also true of the legacy stream while a blocking one captures. False if the driver does not say.
inline bool is_in_capture(const placed_stream& stream) {
  return detail::is_capturing(placed_stream::scope{stream}.get()).value_or(false);
}

inline void require_no_capture(const placed_stream& stream, const char* action) {
  if (is_in_capture(stream)) detail::refuse(action, "its stream is being captured into a graph");
}

/// Even asking that of the legacy stream would invalidate a blocking stream's capture.
inline detail::context_ref context_of(const placed_stream& stream) {
  if (detail::is_default_stream(stream.handle()) && is_in_capture(stream))
    return detail::context_ref::of(follower_on(stream.device()).context());
  return detail::regular_context_of(placed_stream::scope{stream}.get());
}

inline detail::unique_event event_after(const placed_stream& stream) {
  const detail::relaxed_capture relaxed;
  return detail::event_after(placed_stream::scope{stream}.get());
}

inline void wait_on_host(const placed_stream& stream) {
  require_no_capture(stream, "wait for a buffer");
  const detail::relaxed_capture relaxed;
  detail::synchronize(placed_stream::scope{stream}.get());
}

/// A capture cannot wait for work outside it, so the host then does.
inline void order(const placed_stream& earlier, const placed_stream& later) {
  for (const placed_stream& stream : {earlier, later}) {
    if (stream.handle() == CU_STREAM_LEGACY && is_in_capture(stream)) {
      detail::refuse("order a buffer's work with the legacy stream",
                     "a blocking stream is being captured; make the view before the capture");
    }
  }
  if (is_in_capture(later) && !is_in_capture(earlier)) return wait_on_host(earlier);
  const detail::unique_event done = event_after(earlier);
  detail::make_wait(placed_stream::scope{later}.get(), done.get());
}

/// Who must wait for the work of a buffer's other streams: only its next owner, or also views and receivers.
enum class heeded_by { reuse, everyone };

/// A buffer's own stream, and the contexts in which others have had it.
///
/// Those others are never touched again. The array protocols give a bare handle or none, and the stream may
/// be destroyed long before the view.
class work_order {
 public:
  placed_stream own;

  explicit work_order(placed_stream stream) noexcept : own{stream} {}

  [[nodiscard]] bool has_other_users(heeded_by waiter) const noexcept {
    return waiter == heeded_by::reuse ? !contexts_.empty() : heeded_by_everyone_;
  }

  /// Any stream in the context of `user` may use the buffer from now on. Does not block.
  void admit_all_beside(const placed_stream& user, heeded_by waiters) {
    heeded_by_everyone_ |= waiters == heeded_by::everyone;
    for (const placed_stream& stream : {own, user}) {
      const detail::context_ref added = context_of(stream);
      const auto is_added = [&](const detail::context_ref& known) { return known.id == added.id; };
      if (std::none_of(contexts_.begin(), contexts_.end(), is_added)) contexts_.push_back(added);
    }
  }

  void move_to(const placed_stream& stream) {
    own = stream;
    if (has_other_users(heeded_by::reuse)) admit_all_beside(stream, heeded_by::reuse);
  }

  /// A stream that is behind all work that has been queued on the buffer. None of the program's streams is
  /// made to wait. If there are other users, this invalidates any capture that is open in their contexts.
  [[nodiscard]] placed_stream latest(heeded_by waiter) const {
    if (!has_other_users(waiter)) return own;
    detail::load_sharing();
    const detail::relaxed_capture relaxed;
    CUstream follower = follower_on(own.device()).stream();
    for (const detail::context_ref& context : contexts_) {
      if (context.destroyed()) continue;
      const detail::context_guard guard{context.handle};
      detail::make_wait(follower, detail::event_after_everything().get());
    }
    return {follower, own.device()};
  }

 private:
  std::vector<detail::context_ref> contexts_;
  bool heeded_by_everyone_ = false;
};

}  // namespace cupool::python
