// Which blocks a graph may use: all that were live during its capture. Nothing says which of them it does.
#pragma once

#include <algorithm>
#include <atomic>
#include <mutex>
#include <src/driver/capture_gate.hpp>
#include <src/driver/graph.hpp>
#include <src/driver/stream.hpp>
#include <vector>

namespace cupool::python {

/// Set once a graph, or all graphs of a private pool, are gone.
using graph_end = detail::shared_flag;

/// Thread-safe. Its clock advances at the end of each capture.
class capture_log {
 public:
  using moment = std::uint64_t;
  class open_capture;

  /// For a block that is allocated now. One from a capture is that graph's own, and so counts as later.
  [[nodiscard]] moment birth(bool in_capture) const noexcept {
    return clock_ + (in_capture && open_ != 0 ? 1 : 0);
  }

  /// A graph that exists may use the blocks that were born before this.
  moment horizon() {
    const std::lock_guard lock{mutex_};
    while (!graphs_.empty() && *graphs_.back().gone) graphs_.pop_back();
    last_horizon_ = graphs_.empty() ? 0 : graphs_.back().end;
    return open_ != 0 ? UINT64_MAX : last_horizon_.load();
  }

  bool may_be_in_a_graph(moment born) { return (open_ != 0 || born < last_horizon_) && born < horizon(); }

  /// For a stream that was found capturing. If nobody has announced that, its end will not be seen either, so
  /// the capture counts as ending now.
  void notice(CUstream capturing) {
    if (open_ != 0) return;
    const detail::stream_identity stream = detail::identify(capturing);
    if (!stream.capturing() || last_noticed_.exchange(stream.id) == stream.id) return;
    const graph_end gone = watch(stream);
    const std::lock_guard lock{mutex_};
    add(gone);
  }

  static graph_end watch(const detail::stream_identity& capturing) {
    const auto gone = std::make_shared<std::atomic<bool>>(false);
    detail::watch_end_of(capturing.graph, gone, gone);
    return gone;
  }

 private:
  struct graph {
    graph_end gone;
    moment end;
  };

  void add(const graph_end& gone) {
    const auto is_stale = [&](const graph& old) { return old.gone == gone || *old.gone; };
    graphs_.erase(std::remove_if(graphs_.begin(), graphs_.end(), is_stale), graphs_.end());
    graphs_.push_back({gone, last_horizon_ = ++clock_});
  }

  std::atomic<moment> clock_{0}, last_horizon_{0};
  std::atomic<int> open_{0};
  std::atomic<unsigned long long> last_noticed_{0};
  std::mutex mutex_;
  std::vector<graph> graphs_;  ///< Oldest first.
};

/// Lives from before a capture begins until after it has ended. Making one can block.
class capture_log::open_capture {
 public:
  explicit open_capture(capture_log& log) : log_{log} { ++log_.open_; }
  open_capture(const open_capture&) = delete;
  open_capture& operator=(const open_capture&) = delete;
  ~open_capture() {
    const std::lock_guard lock{log_.mutex_};
    for (const graph_end& gone : graphs_) log_.add(gone);
    --log_.open_;
  }

  /// Says what it makes.
  void add_graph(const graph_end& gone) {
    if (std::count(graphs_.begin(), graphs_.end(), gone) == 0) graphs_.push_back(gone);
  }

 private:
  detail::announced_capture announced_;
  capture_log& log_;
  std::vector<graph_end> graphs_;
};

}  // namespace cupool::python
