// Working with a stream of PyTorch's from a thread that may have any device current.
#pragma once

#include <cupool/detail/hit/null_stream.hpp>
#include <map>
#include <mutex>
#include <src/driver/capture_gate.hpp>
#include <src/driver/event.hpp>
#include <src/driver/service_context.hpp>

#include "engine.hpp"

namespace cupool::python {

/// Thread-safe.
class primary_contexts {
 public:
  CUcontext of(int device) {
    std::unique_lock lock{mutex_};
    detail::service_context& found = contexts_.try_emplace(device, device).first->second;
    lock.unlock();
    return found.context();
  }

 private:
  std::mutex mutex_;
  std::map<int, detail::service_context> contexts_;
};

/// While this lives, the stream's device is current.
class stream_scope {
 public:
  stream_scope(primary_contexts& contexts, torch_stream stream)
      : handle_{detail::legacy_null_stream.resolve(stream.handle)},
        guard_{detail::is_current_device(stream.device) ? nullptr : contexts.of(stream.device)} {}

  [[nodiscard]] CUstream get() const noexcept { return handle_; }
  [[nodiscard]] bool may_capture() const noexcept { return !detail::surely_not_capturing(handle_); }

 private:
  CUstream handle_;
  detail::context_guard guard_;
};

/// The streams besides its own that have used a block.
class stream_uses {
 public:
  [[nodiscard]] bool any() const noexcept { return any_; }
  [[nodiscard]] const std::vector<torch_stream>& unfenced() const noexcept { return unfenced_; }

  /// Captured work needs no event, so a capture's stream that may not last is not kept.
  void add(primary_contexts& contexts, torch_stream stream) {
    const auto is_same = [&](torch_stream other) {
      return other.handle == stream.handle && other.device == stream.device;
    };
    if ((stream.lasts || !stream_scope{contexts, stream}.may_capture()) &&
        std::none_of(unfenced_.begin(), unfenced_.end(), is_same))
      unfenced_.push_back(stream);
    any_ = true;
  }

  /// From the free on: records an event on each stream that is not capturing. Does nothing during a capture,
  /// which could reach any of them meanwhile.
  void fence(primary_contexts& contexts) {
    if (unfenced_.empty()) return;
    const detail::between_captures pass;
    if (!pass) return;
    for (auto next = unfenced_.begin(); next != unfenced_.end();) {
      const detail::relaxed_capture relaxed;
      const stream_scope on{contexts, *next};
      if (on.may_capture()) {
        ++next;
        continue;
      }
      detail::unique_event made = detail::make_event();
      detail::record_event(made.get(), on.get());
      fences_.push_back(std::move(made));
      next = unfenced_.erase(next);
    }
  }

  bool have_ended() {
    const detail::relaxed_capture relaxed;
    while (!fences_.empty() && detail::query_event(fences_.back().get()) == CUDA_SUCCESS) fences_.pop_back();
    return fences_.empty() && unfenced_.empty();
  }

 private:
  std::vector<torch_stream> unfenced_;
  std::vector<detail::unique_event> fences_;
  bool any_ = false;
};

}  // namespace cupool::python
