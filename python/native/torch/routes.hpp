// Which allocations go to which private pool, and whether a capture is open.
#pragma once

#include <thread>

#include "region.hpp"
#include "streams.hpp"

namespace cupool::python {

struct destination {
  pool_id pool;
  region_tag tag;
};

/// Needs the lock of `private_pools`.
class route_table {
 public:
  explicit route_table(primary_contexts& contexts) noexcept : contexts_{contexts} {}

  [[nodiscard]] bool empty() const noexcept { return routes_.empty(); }

  /// A failed one counts until it is dropped. So does one whose route has ended at a conditional node.
  [[nodiscard]] bool has_capture() {
    if (std::any_of(routes_.begin(), routes_.end(), [](const route& item) { return !item.captures.empty(); }))
      return true;
    if (!outermost_is_open()) outermost_.reset();
    return outermost_.has_value();
  }

  [[nodiscard]] std::optional<destination> find(CUstream stream) const {
    const auto accepts = [&](const route& item) { return item.accepts(stream); };
    const auto found = std::find_if(routes_.rbegin(), routes_.rend(), accepts);
    return found != routes_.rend() ? std::optional{destination{found->pool, found->tag}} : std::nullopt;
  }

  void begin(pool_id pool, std::function<bool(CUstream)> accepts) {
    routes_.push_back({pool, std::move(accepts), std::this_thread::get_id(), {}, own_tagging.tag});
  }

  /// PyTorch begins the route again around each conditional node, perhaps with another stream current.
  /// False if the pool has no route.
  bool mark_capture(pool_id pool, torch_stream stream) {
    const auto found = newest_to(pool);
    if (found == routes_.end()) return false;
    found->captures = {stream};
    if (outermost_is_open()) {
      found->captures.push_back(*outermost_);
    } else {
      outermost_ = stream;
    }
    return true;
  }

  /// Whether the route that was just marked, with that stream current, continues a capture.
  [[nodiscard]] bool is_in_open_capture(torch_stream current) const {
    return may_capture(current) || outermost_is_open();
  }

  /// False if there is none.
  bool end(pool_id pool) {
    const auto found = newest_to(pool);
    if (found == routes_.end()) return false;
    routes_.erase(found);
    return true;
  }

  /// Some releases of PyTorch never end the route of a capture that has failed. A route begins just before
  /// its capture, so only its own thread can tell the two apart. Returns their pools.
  std::vector<pool_id> drop_failed_captures() {
    std::vector<pool_id> dropped;
    for (auto next = routes_.begin(); next != routes_.end();) {
      const bool failed =
          next->thread == std::this_thread::get_id() && !next->captures.empty() &&
          std::none_of(next->captures.begin(), next->captures.end(),
                       [&](torch_stream stream) { return !stream.lasts || may_capture(stream); });
      if (failed) dropped.push_back(next->pool);
      next = failed ? routes_.erase(next) : std::next(next);
    }
    return dropped;
  }

 private:
  struct route {
    pool_id pool;
    std::function<bool(CUstream)> accepts;
    std::thread::id thread;
    std::vector<torch_stream> captures;  ///< If it is a capture's, one of these is capturing.
    region_tag tag;  ///< Of its thread. A capture's backward pass runs on another, which has none.
  };

  [[nodiscard]] bool may_capture(torch_stream stream) const {
    return stream_scope{contexts_, stream}.may_capture();
  }

  [[nodiscard]] bool outermost_is_open() const {
    return outermost_ && outermost_->lasts && may_capture(*outermost_);
  }

  /// The calling thread's come first.
  std::vector<route>::iterator newest_to(pool_id pool) {
    auto best = routes_.end();
    const std::thread::id self = std::this_thread::get_id();
    for (auto item = routes_.begin(); item != routes_.end(); ++item) {
      if (item->pool == pool && (best == routes_.end() || item->thread == self || best->thread != self))
        best = item;
    }
    return best;
  }

  primary_contexts& contexts_;
  std::vector<route> routes_;  ///< Oldest first.
  std::optional<torch_stream> outermost_;
};

}  // namespace cupool::python
