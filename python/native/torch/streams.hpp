// Working with a stream of PyTorch's from a thread that may have any device current.
#pragma once

#include <cupool/detail/hit/null_stream.hpp>
#include <map>
#include <mutex>
#include <optional>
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

/// The nodes of a capture after which other streams no longer use a block.
struct captured_uses {
  unsigned long long capture;
  detail::frontier ends;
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
    const bool is_kept = stream.lasts || !stream_scope{contexts, stream}.may_capture();
    if (is_kept && std::none_of(unfenced_.begin(), unfenced_.end(), is_same)) unfenced_.push_back(stream);
    knows_all_ = knows_all_ && stream.lasts;
    any_ = true;
  }

  /// Where those streams stand now, if all of them take part in one capture.
  [[nodiscard]] std::optional<captured_uses> position(primary_contexts& contexts) const {
    std::optional<captured_uses> found;
    if (!knows_all_) return found;
    for (const torch_stream stream : unfenced_) {
      const stream_scope on{contexts, stream};
      if (!on.may_capture()) return std::nullopt;
      const detail::stream_identity now = detail::identify(on.get());
      if (!found) found = captured_uses{now.id, {}};
      if (!now.capturing() || now.id != found->capture) return std::nullopt;
      found->ends.insert(found->ends.end(), now.position.begin(), now.position.end());
    }
    return found;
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
  bool knows_all_ = true;  ///< Each may still be asked.
};

}  // namespace cupool::python
